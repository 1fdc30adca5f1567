# shellcheck shell=bash
# Decides whether an attempt that has ended is followed by another. Jobs and clients both call it.
# shellcheck source=scripts/schedulers/hooks.sh
source "${BASH_SOURCE[0]%/*/*}/schedulers/hooks.sh"
# shellcheck source=scripts/lib/exists.sh
source "${BASH_SOURCE[0]%/*/*}/lib/exists.sh"

# restart_cause ATTEMPT [CAUSE]. Prints walltime, preempted or lost, or fails if none applies.
# CAUSE is the scheduler's own answer, if a client has one.
restart_cause() {
  local kind='' cause=${2:-}
  exists "$1/outcome" && read -r kind _ <"$1/outcome"
  case $kind in walltime | lost | signalled | failed | '') ;; *) return 1 ;; esac
  [[ -z $cause && $kind == walltime ]] && cause=walltime
  [ -n "$cause" ] || cause=$(end_cause "$1")
  # These can come before the job script's first line, or look like a failure to start.
  [[ $cause == preempted || $cause == lost ]] && echo "$cause" && return
  [ "$kind" != failed ] && exists "$1/started" || return
  case $cause in
  walltime) echo "$cause" ;;
  # A signal to the whole job that nothing explains was somebody's cancel.
  '') ! exists "$1/signalled" && echo lost ;;
  *) return 1 ;; # a cancel was meant, and too little memory would only happen again
  esac
}

# Succeeds, and leaves the cause in the file `again`, if there is to be a next attempt.
goes_again() {
  local cause next=$((${1##*/} + 1))
  exists "$1/again" && return
  [ -d "${1%/*}/$next" ] && ! exists "$1/ended.json" || return
  # The client that was to queue it may have been interrupted.
  [ -z "${queued:-}" ] || exists "${1%/*/*}/allocations/$next.submit" || return
  cause=$(restart_cause "$@") || return
  echo "$cause" >"$1/.again.$$" && mv -f "$1/.again.$$" "$1/again"
}
