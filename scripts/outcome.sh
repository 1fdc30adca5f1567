# shellcheck shell=bash
# The shell's half of launcher/node/attempt.py: the first writer says how an attempt ended.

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

# A second between two looks at the outcome. Unlike `sleep`, it leaves no process behind.
pause() { read -rt 1 <> <(:); }
