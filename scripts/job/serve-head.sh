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

# The timeout that once.sh sets also gives a job on this machine a process group of its own.
call_submit() {
  local code
  (trap - TERM INT HUP && exec bash "$runtime/site/once.sh" "$job/submit" bash "$job/submit.sh")
  code=$?
  # The agent may be gone by now, and the job script may have looked for this job a moment ago.
  ! exists "$attempt/outcome" || call_cancel >&2
  return "$code"
}

call_cancel() { withdraw "$job"; }

call_find() { find_job "$(<"$job/job-name")"; }

call_running() { running_jobs; }

while tick 1 && ! exists "$attempt/outcome"; do
  [ -e "$attempt/call" ] || continue
  mv "$attempt/call" "$attempt/.call"
  read -r call verb number <"$attempt/.call"
  job=${attempt%/*/*}/added/$number
  said=$("call_$verb" 2>"$attempt/.errors")
  code=$?
  ((code == 0)) || said=$(<"$attempt/.errors")
  printf '%s\n' "$call" "$code" "$said" >"$attempt/.answer" && mv "$attempt/.answer" "$attempt/answer"
done
