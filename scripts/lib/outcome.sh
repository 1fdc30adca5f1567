# shellcheck shell=bash
# The shell's half of launcher/node/protocol/attempt.py: the first writer says how an attempt ended.

# claim_outcome ATTEMPT KIND PHASE RANK MESSAGE [CODE]
claim_outcome() {
  local text file=$1/outcome draft=$1/.outcome.$4.$$.$RANDOM
  [ -e "$file" ] && return
  printf -v text '%s %s %s %s\n%s\n' "$2" "${6:-125}" "$3" "$4" "$5"
  # On a full disk, it goes into the room that `up` has set aside.
  if printf %s "$text" 2>/dev/null >"$draft" ||
    { mv "$1/reserve" "$draft" && printf '%s%s\n' "$text" "$1 is on a disk that is full" 1<>"$draft"; }; then
    ln "$draft" "$file" 2>/dev/null || mv -n "$draft" "$file"
  fi
  rm -f "$draft"
}

# claim_node_outcome ATTEMPT KIND PHASE RANK MESSAGE
# The end of an added or a draining node is its own, and not that of the whole job.
claim_node_outcome() {
  local whose=$1
  [[ (-e $1/addition.json && ! -e $1/required) || -e $1/nodes/$4/draining ]] && whose=$1/nodes/$4
  claim_outcome "$whose" "${@:2}"
}

# Waits a second, and lets traps run meanwhile. `read -t` would do, but it can hang in bash 4.
pause() {
  sleep 1 >&- 2>&- &
  wait $!
}
