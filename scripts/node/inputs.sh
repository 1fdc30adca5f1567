# shellcheck shell=bash
# Makes the folder into which the agent copies local inputs. Needs folders.sh and stage.sh.
# `local_inputs` has the same path on every node, and leads to the first disk that has room.
# Two nodes of a cluster on one host share it, and the last to leave removes it.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py

input_folders=()

share_folder() {
  local lock
  mkdir -m 700 "$1" 2>/dev/null
  [[ -O $1 && ! -L $1 ]] && exec {lock}<"$1" && flock -s -w 20 "$lock" || return
  if [ ! -d "$1" ] || has_changed_hands "$1" "$lock"; then # its last user was just removing it
    share_folder "$1"
    return
  fi
  input_folders+=("$1") input_locks+=("$lock")
  : >"$1/owner"
}

# The agent says what is wrong, if it turns out to need the folder.
share_input_folders() {
  local base real=${temp%/*}/${local_inputs##*/}
  [ -n "$local_inputs" ] && share_folder "$local_inputs" || return
  for base in "${disk_bases[@]}"; do
    ! is_ram "$base" && ((fs_free >= local_inputs_kb)) && real=$base/${local_inputs##*/} && break
  done
  [ ! -d "$local_inputs/inputs" ] || real=$(readlink -f "$local_inputs/inputs/..")
  if [ "$real" -ef "$local_inputs" ]; then
    mkdir -p "$real/inputs"
  else
    share_folder "$real" && mkdir -p "$real/inputs" && ln -sfT "$real/inputs" "$local_inputs/inputs"
  fi
}

leave_input_folders() {
  local lock own
  for lock in "${input_locks[@]}"; do flock -u "$lock"; done
  for own in "${input_folders[@]}"; do if_abandoned remove_folder "$own"; done 2>/dev/null
}
