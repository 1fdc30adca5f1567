#!/bin/bash
# pieces.sh SETTINGS FOLDER PREFIX ARTIFACT STORE WORKERS
# Stages an artifact that is made of pieces to PREFIX, with WORKERS processes side by side.
# The pieces are files in STORE or, if that is empty, ranges of ARTIFACT. Each is copied to FOLDER
# and verified there before it is used. If one is bad, this says why in FOLDER/bad-piece.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py
set +euf -o pipefail
# shellcheck source=/dev/null
source "$1"
folder=$2 prefix=$3 artifact=$4 store=$5 workers=$6
work=$folder/pieces zstd=$folder/zstd/bin/zstd
hasher=(sha256sum)
# OpenSSL uses the processor's SHA instructions, and coreutils mostly does not.
openssl dgst -sha256 -r </dev/null >/dev/null 2>&1 && hasher=(openssl dgst -sha256 -r)

reject() {
  printf '%s\n' "$@" >"$folder/bad-piece"
  return 1
}

# fetch FIRST COUNT. Copies pieces into the current folder, and sets `names` to theirs, in order.
fetch() {
  local index name
  local -A starts=() sizes=()
  names=("${piece_hashes[@]:$1:$2}")
  for ((index = $1; index < $1 + $2; index++)); do
    starts[${piece_hashes[index]}]=${piece_starts[index]}
    sizes[${piece_hashes[index]}]=${piece_sizes[index]}
  done
  local sources=()
  for name in "${!starts[@]}"; do
    if [ -z "$store" ]; then
      dd if="$artifact" of="$name" bs=4M iflag=skip_bytes,count_bytes status=none \
        skip="${starts[$name]}" count="${sizes[$name]}" || return
    else
      [ -r "$store/$name" ] || reject "$store/$name" "this piece of it is missing" || return
      sources+=("$store/$name")
    fi
  done
  # Over NFS, a read fails if another `up` renews the piece just then; see site/install.sh.
  [ -z "$store" ] || cp -- "${sources[@]}" . 2>/dev/null || cp -- "${sources[@]}" .
}

verify() {
  local found name
  "${hasher[@]}" "${names[@]}" >hashes || return
  while read -r found name; do
    name=${name#\*}
    [ "$found" = "$name" ] ||
      reject "${store:-$artifact}${store:+/$name}" "a piece of it has the SHA-256 $found, not $name" ||
      return
  done <hashes
}

# write_at FILE OFFSET COMMAND... Writes a command's output into a file, which others write to as well.
write_at() {
  { dd bs=1M oflag=seek_bytes seek="$2" count=0 conv=notrunc status=none && "${@:3}"; } 1<>"$1"
}

# unpack_batch INDEX
unpack_batch() {
  local first count holds offset mode file=$prefix/${batch_files[$1]}
  read -r first count holds offset mode < <(echo "${batches[$1]}")
  fetch "$first" "$count" && verify || return
  case $holds in
  bytes) write_at "$prefix" "$offset" cat "${names[@]}" ;;
  members) "$zstd" -dc "${names[@]}" | tar -x --no-same-owner -C "$prefix" 2>&1 | tail -n 3 >&2 ;;
  slice)
    { [ -d "${file%/*}" ] || mkdir -p "${file%/*}"; } &&
      write_at "$file" "$offset" "$zstd" -dc "${names[@]}" &&
      { [ "$mode" = - ] || chmod "$mode" "$file"; }
    ;;
  esac && rm -f "${names[@]}"
}

# Each worker takes the next batch that no other has, and all stop once one has failed.
work_on_batches() {
  local index
  mkdir "$work/$1" && cd "$work/$1" || return
  for index in "${!batches[@]}"; do
    [ ! -e "$work/failed" ] || return
    set -C
    { : >"$work/taken-$index"; } 2>/dev/null || { [ -e "$work/taken-$index" ] && continue; } || return
    set +C
    unpack_batch "$index" || { : >"$work/failed"; return 1; }
  done
}

mkdir "$work" || exit
pids=() status=0
for ((worker = 0; worker < workers && worker < ${#batches[@]}; worker++)); do
  work_on_batches "$worker" &
  pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid" || status=1; done
rm -rf "$work"
exit "$status"
