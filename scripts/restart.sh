# shellcheck shell=bash
# Whether an attempt that has ended is followed by another. Jobs and clients both decide it here.

# Prints walltime, preempted or lost, if that is what ended the attempt $1. $2 is the scheduler's word.
restart_cause() {
  local kind='' said
  [ -e "$1/started" ] || return
  read -r kind _ 2>/dev/null <"$1/outcome"
  said=$(tail -qn 200 "$1/job.log" "${1%/*/*}/allocations/${1##*/}.submit/pbs.out" 2>/dev/null)
  case $kind in walltime | lost | signalled | '') ;; *) return 1 ;; esac
  if [ -n "${2:-}" ]; then
    echo "$2"
  elif [[ $kind == walltime || $said =~ DUE\ TO\ TIME\ LIMIT|job\ killed:\ walltime ]]; then
    echo walltime
  elif [[ $said =~ DUE\ TO\ PREEMPTION|terminated\ by\ Scheduler@ ]]; then
    echo preempted
  elif [[ $said =~ DUE\ TO\ NODE\ FAILURE|Node\ failure\ on|requested\ job\ die ]]; then
    echo lost
  elif [[ $said =~ oom.kill\ event|memory\ limit|Out\ Of\ Memory|job\ killed:\ [a-z]*mem|Cgroup\ mem ]]; then
    return 1 # it would only happen again
  elif [[ -e $1/signalled || $said =~ \*\*\*\ JOB\ [0-9]+\ ON\ [^\ ]+\ CANCELLED|terminated\ by ]]; then
    return 1
  else
    echo lost
  fi
}

# Succeeds, and leaves the cause in the file `again`, if there is to be a next attempt.
goes_again() {
  local cause
  [ -e "$1/again" ] && return
  [[ -d ${1%/*}/$((${1##*/} + 1)) && ! -e $1/ended.json ]] && cause=$(restart_cause "$@") || return
  echo "$cause" >"$1/.again.$$" && mv -f "$1/.again.$$" "$1/again"
}
