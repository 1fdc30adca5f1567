# shellcheck shell=bash
# install.sh TARGET TOKEN ARTIFACT SNAPSHOT, with a .tar.gz as its input
# Creates the folder TARGET atomically, and is safe to retry with the same TOKEN.
# Exits 17 if TARGET exists with another token.

untar() { tar -xz --no-same-owner --no-same-permissions "$@"; }
cat_pieces() { (cd "${snapshot%/*/*}/pieces" && xargs -r cat); }
is_ours() { [ "$(cat "$1/.token" 2>/dev/null)" = "$token" ]; }

# The token comes last in the input, so an input that was cut short has none.
fill() {
  untar -m -C "$draft" && is_ours "$draft" || return
  if [ -n "$artifact" ]; then
    # shellcheck source=scripts/stage/stage.sh
    source "$draft/runtime/stage/stage.sh" && cut_unpacker "$artifact" "$draft/runtime/unpacker.tar" || return
  fi
  if [ -n "$snapshot" ]; then
    # With the laptop's dates, a site's purge would take these new files for old ones.
    mkdir "$draft/workdir" && cat_pieces <"$snapshot" | untar -m -C "$draft/workdir" &&
      (cd "$draft" && find workdir -print0 >workdir.names) &&
      : >"$draft/workdir.taken"
  fi
}

set -o pipefail
target=$1 token=$2 artifact=$3 snapshot=$4
(umask 077 && mkdir -p "${target%/*}") && draft=$(mktemp -d "${target%/*}/.draft-XXXXXX") || exit
fill && mv -T "$draft" "$target"
rm -rf "$draft"
[[ -z $snapshot || ! -d $target ]] || rm -f "$snapshot"
is_ours "$target" && exit
[ -d "$target" ] && exit 17
exit 1
