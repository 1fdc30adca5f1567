#!/bin/bash
# job.sh ATTEMPT FAN_OUT...
# Runs FAN_OUT, which starts node.sh on every node, and exits with the cluster's own code.
# ATTEMPT is the folder of an attempt, or of a further job that brings one more nodes.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py
set +euf
# shellcheck source=scripts/lib/surroundings.sh
source "${BASH_SOURCE[0]%/*/*}/lib/surroundings.sh"
leave_enclosing_cluster
lift_soft_limits
_joins=''
if read -r _joins 2>/dev/null <"$1/joins"; then
  _joins=${1%/*/*}/attempts/$_joins
  # shellcheck source=/dev/null
  source "$_joins/variables.sh" 2>/dev/null # the head's, and not those of whoever called `scale`
fi
# shellcheck source=scripts/lib/inherited.sh
source "${BASH_SOURCE[0]%/*/*}/lib/inherited.sh"
attempt=$1 cluster=${1%/*/*} number=${1##*/} runtime=${BASH_SOURCE[0]%/*/*}
shift
# shellcheck source=scripts/lib/outcome.sh
source "$runtime/lib/outcome.sh"
# shellcheck source=scripts/job/restart.sh
source "$runtime/job/restart.sh"
# shellcheck source=scripts/job/withdraw.sh
source "$runtime/job/withdraw.sh"
# shellcheck source=/dev/null
source "$runtime/node.env"

# The scheduler only waits for the end of --after's jobs, as any one of them may be the last.
check_predecessor() {
  local other kind code name=${after%/*}
  [ -n "$after" ] || return
  for other in "$after"/attempts/*; do
    exists "$other/outcome" && read -r kind code _ <"$other/outcome"
    [ "$kind $code" != "exited 0" ] || return
  done
  claim_outcome "$attempt" refused - - "did not start, because ${name##*/} did not succeed"
  unwanted_code=125
}

# A group's job is also free to start once the head's has been cancelled in the queue.
head_was_cancelled() {
  local name found id_file=$cluster/allocations/${_joins##*/}.id
  ! exists "$_joins/started" && exists "$id_file" && read -r _ name <"$id_file" || return
  found=$(find_job "$name") && [ -z "$found" ]
}

is_wanted() {
  local before=$cluster/attempts/$((number - 1))
  if [ -n "$_joins" ]; then
    ! exists "$attempt/outcome" && ! exists "$_joins/outcome" && ! exists "$_joins/finished" &&
      ! head_was_cancelled
  elif ((number == 1)); then
    check_predecessor
    ! exists "$attempt/outcome"
  else
    withdraw_worker_jobs "$cluster" $((number - 1)) # its script may have died before it could
    exists "$before/started" && await_end_cause "$before"
    ! exists "$attempt/outcome" && goes_again "$before"
  fi
}

# shellcheck disable=SC2329 # by the trap
on_signal() {
  : >"$attempt/signalled" # the whole job, and not just one of its nodes
  claim_outcome "$attempt" signalled - - "the job was told to end"
  [ -z "$queued" ] || log_signal_sender
}

# shellcheck disable=SC2329 # by the trap
end_fan_out() {
  kill -"${next_signal:-TERM}" "$fan_out"
  kill -CONT "$fan_out"
  next_signal=KILL
} 2>/dev/null

may_go_again() {
  goes_again "$attempt" && return
  # The signal may have ended the very programs that were deciding.
  [ -e "$attempt/signalled" ] && goes_again "$attempt" && return
  # The scheduler may have yet to say why it signalled, so the next job decides.
  [[ $kind == signalled || ($kind == lost && -e $attempt/signalled) ]] && explains_signals_late
}

# A client that lost the scheduler's answer can find the job by this, even after its end.
[ -z "$queued" ] || enclosing_job_id >"$attempt/job-id"

fan_out='' next_signal='' unwanted_code=0
trap end_fan_out ALRM
bash "$runtime/job/watch-job.sh" "$attempt" $$ "$_joins" &
watchdog=$!
disown
trap 'kill -KILL "$watchdog" 2>/dev/null' EXIT

if ! is_wanted; then
  claim_outcome "$attempt" stopped - - '' 0
  if [ -z "$_joins" ]; then
    withdraw_worker_jobs "$cluster" "$number"
    withdraw_restarts "$cluster" "$number"
  fi
  : >"$attempt/finished"
  exit "$unwanted_code"
fi

# The nodes get the scheduler's signal too. Ending here first would cut their clean-up short.
trap on_signal TERM INT HUP
[ -z "$queued" ] || echo "${HOSTNAME%%.*}" >"$attempt/host"
printf '%(%s)T\n' -1 >"$attempt/started"
(with_inherited exec bash "$runtime/site/variables.sh" "$attempt/variables.sh")
if [[ -n $head_calls && -z $_joins ]]; then
  bash "$runtime/job/serve-head.sh" "$attempt" $$ &
  disown
fi
broadcast_artifact
with_inherited exec "$@" &
fan_out=$!
while kill -0 "$fan_out" 2>/dev/null; do
  wait "$fan_out"
  status=$?
done
rm -f "$attempt/variables.sh"

kind=failed
exists "$attempt/ready.json" && kind=lost
for node in "$attempt"/nodes/*; do
  exists "$attempt/outcome" && break
  exists "$node/name" && ! exists "$node/left" &&
    claim_outcome "$attempt" lost - "${node##*/}" "the node was lost: its script was killed"
done
claim_outcome "$attempt" "$kind" - - "the nodes ended (code ${status:-unknown}) and none said why"
read -r kind code _ <"$attempt/outcome"
if [ -n "$_joins" ]; then
  code=0 # each node says how it ended
else
  withdraw_worker_jobs "$cluster" "$number"
  may_go_again || withdraw_restarts "$cluster" "$number"
fi
: >"$attempt/finished"
if [ -z "$queued" ] && exists "$attempt/again"; then
  kill -KILL "$watchdog"
  with_inherited exec bash "$cluster/allocations/$((number + 1)).sh"
fi
exit "${code:-125}"
