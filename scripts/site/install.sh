# shellcheck shell=bash
# install.sh TARGET TOKEN ARTIFACT SNAPSHOT [--gzip], with a tar file as its input
# Creates the folder TARGET atomically, and is safe to retry with the same TOKEN.
# Exits 17 if TARGET exists with another token. It needs snapshot.sh.

is_ours() { [ "$(cat "$1/.token" 2>/dev/null)" = "$token" ]; }

# The token comes last in the input, so an input that was cut short has none.
fill() {
  tar -xm --no-same-owner --no-same-permissions ${compression:+"$compression"} -C "$draft" && is_ours "$draft" || return
  if [ -n "$artifact" ]; then
    # shellcheck source=scripts/stage/stage.sh
    source "$draft/runtime/stage/stage.sh" && cut_unpacker "$artifact" "$draft/runtime/unpacker.tar" || return
  fi
  if [ -n "$snapshot" ]; then
    mkdir "$draft/workdir" && unpack_snapshot "${snapshot%/*/*}" "$snapshot" "$draft/workdir" &&
      cp "$snapshot" "$draft/workdir.pieces" &&
      { [ ! -e "$draft/workdir/.launcher-sent" ] || mv "$draft/workdir/.launcher-sent" "$draft/workdir.sent"; } &&
      (cd "$draft" && find workdir -print0 >workdir.names) &&
      : >"$draft/workdir.taken"
  fi
}

# A queued job must not lose to a purge what an earlier `up` has sent, so it gets new copies.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py
renew_old_artifact() (
  # shellcheck source=/dev/null
  source "$target/runtime/node.env" && [ -n "$queued" ] || exit
  files=("${piece_hashes[@]/#/"$piece_store"/}")
  [ -n "$piece_store" ] || files=("$artifact")
  [[ -n $piece_store || $artifact == "${target%/clusters/*}"/artifacts/* ]] || exit # the user's own
  printf '%s\0' "${files[@]}" | xargs -0 bash -c 'find "$@" -maxdepth 0 -mtime +2 -print0' find |
    while IFS= read -rd '' file; do
      copy=${file%/*}/.$token.partial
      { cp "$file" "$copy" && mv -f "$copy" "$file"; } || rm -f "$copy"
    done
)

set -o pipefail
target=$1 token=$2 artifact=$3 snapshot=$4 compression=$5
(umask 077 && mkdir -p "${target%/*}") && draft=$(mktemp -d "${target%/*}/.draft-XXXXXX") || exit
fill && mv -T "$draft" "$target"
rm -rf "$draft"
[[ -z $snapshot || ! -d $target ]] || rm -f "$snapshot"
if is_ours "$target"; then
  [ -z "$artifact" ] || renew_old_artifact 2>/dev/null
  exit 0
fi
[ -e "$target" ] && exit 17
exit 1
