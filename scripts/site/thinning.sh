# shellcheck shell=bash
# Takes out of an ended run's copy of the working folder what the pieces of its snapshot hold too.
# It needs snapshot.sh. Each function runs in the cluster's folder, whose site folder is ../../..

# Prints the hash and the name of each file under $1 that passes the further tests of `find`.
# A name with a backslash or a newline is left out, since sha256sum would escape it.
hashes_in() (
  export LC_ALL=C
  cd "$1" && find . -type f "${@:2}" -print0 | xargs -0r sha256sum | grep -av '^[\]' | sort
)

# Prints the paths in the copy that the run's own links lead to. Those are results, through the link.
linked_paths() {
  find output submitted workdir -type l \( ! -path 'workdir/*' -o -cnewer workdir.taken \) \
    -exec realpath -m --relative-base=workdir {} + 2>/dev/null | LC_ALL=C grep -av '^/'
}

# Prints the files that are as they were sent, each ended by a NUL. $1 holds the unpacked snapshot.
spare_files() (
  export LC_ALL=C
  comm -12 <(hashes_in "$1") <(hashes_in workdir ! -cnewer "$PWD/workdir.taken") |
    cut -b67- | grep -avFf <(linked_paths) | tr '\n' '\0'
)

# thin_copy DRY_RUN. Prints the KiB that it frees, if any.
# It creates no file at the site, which may be at its quota, and a killed call can be repeated.
thin_copy() (
  [[ -d workdir && ! -L workdir && -e workdir.taken ]] && has_sound_pieces ../../.. workdir.pieces || exit
  work=$(mktemp -d) || exit
  trap 'rm -rf "$work"' EXIT
  mkdir "$work/sent" && unpack_snapshot ../../.. workdir.pieces "$work/sent" || exit
  spare_files "$work/sent" >"$work/spare"
  [ ! -s "$work/spare" ] || (cd workdir && du -ck --files0-from="$work/spare") | tail -n 1 | cut -f1
  [ -z "$1" ] || exit 0
  [ -e workdir.thinning ] || { : >workdir.names && mv workdir.names workdir.thinning; } || exit
  cat "$work/spare" >>workdir.thinning && (cd workdir && xargs -0r rm -f) <"$work/spare" || exit
  # Only the folders that this has emptied go, and `rmdir` leaves the others.
  (cd workdir && xargs -0r dirname -z | sort -zru | xargs -0r rmdir -p 2>/dev/null) <"$work/spare"
  mv workdir.thinning workdir.thinned
)

# Makes the folder workdir.restored, with the files that were taken out and the links to them.
restore_copy() (
  set -o pipefail
  shopt -s nullglob
  lists=(workdir.thinn{ing,ed}*)
  ((${#lists[@]})) || exit 0
  if [ -d workdir.restored ]; then
    touch workdir.restored # so that `gc` spares it for a while
    exit
  fi
  if ! has_sound_pieces ../../.. workdir.pieces; then
    echo "gc has left the files that were sent to its pieces, and the site has since lost some of those" >&2
    exit 1
  fi
  draft=$(mktemp -d .draft-XXXXXX) || exit
  trap 'rm -rf "$draft"' EXIT
  unpack_snapshot ../../.. workdir.pieces "$draft" || exit
  export LC_ALL=C
  # The run may have changed or deleted the others.
  (cd "$draft" && find . -type f -print0) | sort -z | comm -z -23 - <(sort -zu "${lists[@]}") |
    (cd "$draft" && xargs -0r rm -f) || exit
  mv -T "$draft" workdir.restored 2>/dev/null || [ -d workdir.restored ]
)
