#!/bin/bash
# serve-head.sh ATTEMPT JOB_SCRIPT_PID
# Runs beside job.sh, and calls the scheduler for the head's agent. See node/scaling/host_calls.py.
# shellcheck disable=SC2154,SC2329 # the settings come from node.env; `verb` names the function
# shellcheck source=scripts/lib/watchdog.sh
source "${BASH_SOURCE[0]%/*/*}/lib/watchdog.sh"
# shellcheck source=scripts/schedulers/hooks.sh
source "$runtime/schedulers/hooks.sh"
# shellcheck source=scripts/job/withdraw.sh
source "$runtime/job/withdraw.sh"

# submit_once COMMAND... Runs COMMAND with the variables that `up` had, and none of this job's own.
submit_once() (
  trap - TERM INT HUP
  # shellcheck disable=SC2016 # for the shell inside
  exec env -i "$BASH" -c 'source "$0" && exec "$BASH" "$@"' "$attempt/variables.sh" \
    "$runtime/site/once.sh" "$job/submit" "$@"
)

# The timeout that once.sh sets also gives the job a process group of its own.
start_here() {
  # shellcheck disable=SC2016 # for the shell inside
  submit_once bash -c 'bash "$0" &' "$job/job.sh"
}

call_submit() {
  local id
  [ -n "$queued" ] || { start_here; return; }
  # Whatever the words of an error, a job that is in the queue has not been refused.
  id=$(submit_job "$job" "$name" "$seconds") || { id=$(find_job "$name" 2>/dev/null) && [ -n "$id" ]; } || {
    rm -f "$job/submit.variables"
    return 1
  }
  id=${id##*$'\n'}
  echo "${id%%;*} $name" >"$job/allocation.id"
  echo "${id%%;*}"
  ! exists "$attempt/outcome" || call_cancel # the job script may have looked for it a moment ago
}

call_cancel() {
  withdraw "$job/allocation.id" "$job"
  rm -f "$job/submit.variables"
}

call_find() { find_job "$name"; }

while tick && ! exists "$attempt/outcome"; do
  [ -e "$attempt/call" ] || continue
  mv "$attempt/call" "$attempt/.call"
  read -r call verb number name seconds <"$attempt/.call"
  job=${attempt%/*/*}/added/$number
  said=$("call_$verb" 2>"$attempt/.errors")
  code=$?
  ((code == 0)) || said=$(<"$attempt/.errors")
  printf '%s\n' "$call" "$code" "$said" >"$attempt/.answer" && mv "$attempt/.answer" "$attempt/answer"
done
