# shellcheck shell=bash
# The shell's half of launcher/node/attempt.py: the first writer says how an attempt ended.

# claim_outcome ATTEMPT KIND PHASE RANK MESSAGE [CODE]
claim_outcome() {
  local file=$1/outcome draft=$1/.outcome.$4.$$.$RANDOM
  [ -e "$file" ] && return
  printf '%s %s %s %s\n%s\n' "$2" "${6:-125}" "$3" "$4" "$5" >"$draft" &&
    { ln "$draft" "$file" 2>/dev/null || mv -n "$draft" "$file"; }
  rm -f "$draft"
}

# A second between two looks at the outcome. Unlike `sleep`, it leaves no process behind.
pause() { read -rt 1 <> <(:); }
