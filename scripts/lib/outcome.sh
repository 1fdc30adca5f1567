# shellcheck shell=bash
# The shell's half of launcher/node/protocol/files.py: of several writers, the first one wins.

# claim_file FILE TEXT. An outcome on a full disk goes into the room that `up` has set aside.
claim_file() {
  local folder=${1%/*} draft=${1%/*}/.claim.$HOSTNAME.$BASHPID.$RANDOM
  [ -e "$1" ] && return
  if printf %s "$2" 2>/dev/null >"$draft" || { [[ $1 == */outcome ]] && mv "$folder/reserve" "$draft" &&
    printf '%s%s\n' "$2" "$folder is on a disk that is full" 1<>"$draft"; }; then
    ln "$draft" "$1" 2>/dev/null || mv -n "$draft" "$1"
  fi
  rm -f "$draft"
}

# claim_outcome FOLDER KIND PHASE RANK MESSAGE [CODE]
claim_outcome() { claim_file "$1/outcome" "$2 ${6:-125} $3 $4"$'\n'"$5"$'\n'; }

# claim_node_outcome ATTEMPT KIND PHASE RANK MESSAGE
# The end of an added or a draining node is its own, and not that of the whole job.
claim_node_outcome() {
  local whose=$1
  [[ (-e $1/addition.json && ! -e $1/required) || -e $1/nodes/$4/draining ]] && whose=$1/nodes/$4
  claim_outcome "$whose" "${@:2}"
}

# pause SECONDS. Waits, and lets traps run meanwhile. `read -t` would do, but it can hang in bash 4.
pause() {
  sleep "$1" >&- 2>&- &
  wait $!
}
