# shellcheck shell=bash
# Decides whether an attempt that has ended is followed by another. Jobs and clients both call it.
# shellcheck source=scripts/hooks.sh
source "${BASH_SOURCE[0]%/*}/hooks.sh"

# restart_cause ATTEMPT [CAUSE]. Prints walltime, preempted or lost, or fails if none applies.
# CAUSE is the scheduler's own answer, if a client has one.
restart_cause() {
  local kind='' cause=${2:-}
  [ -e "$1/started" ] || return
  read -r kind _ 2>/dev/null <"$1/outcome"
  case $kind in walltime | lost | signalled | '') ;; *) return 1 ;; esac
  [[ -z $cause && $kind == walltime ]] && cause=walltime
  [ -n "$cause" ] || cause=$(end_cause "$1")
  case $cause in
  walltime | preempted | lost) echo "$cause" ;;
  # A signal to the whole job that nothing explains was somebody's cancel.
  '') [ ! -e "$1/signalled" ] && echo lost ;;
  *) return 1 ;; # a cancel was meant, and too little memory would only happen again
  esac
}

# Succeeds, and leaves the cause in the file `again`, if there is to be a next attempt.
goes_again() {
  local cause
  [ -e "$1/again" ] && return
  [[ -d ${1%/*}/$((${1##*/} + 1)) && ! -e $1/ended.json ]] && cause=$(restart_cause "$@") || return
  echo "$cause" >"$1/.again.$$" && mv -f "$1/.again.$$" "$1/again"
}
