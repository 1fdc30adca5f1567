# shellcheck shell=bash
# Functions for a snapshot at a site. ROOT is the site's folder, and LIST a file that names the pieces.

# has_sound_pieces ROOT LIST
has_sound_pieces() { sed 's/.*/&  &/' "$2" | (cd "$1/pieces" && sha256sum -c --status); } 2>/dev/null

# cat_pieces ROOT LIST
cat_pieces() { (cd "$1/pieces" && xargs -r cat) <"$2"; }

# unpack_snapshot ROOT LIST FOLDER
# With the laptop's dates, a site's purge would take these new files for old ones.
unpack_snapshot() (
  set -o pipefail
  cat_pieces "$1" "$2" | tar -xzm --no-same-owner --no-same-permissions -C "$3"
)
