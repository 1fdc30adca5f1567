#!/bin/bash
# job.sh ATTEMPT FAN_OUT...
# Runs FAN_OUT, which starts node.sh on every node, and exits with the cluster's own code.
# ATTEMPT is the folder of an attempt, or of the nodes that `scale` adds to one.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py
set +eu
_joins=''
if read -r _joins 2>/dev/null <"$1/joins"; then
  _joins=${1%/*/*}/attempts/$_joins
  # shellcheck source=/dev/null
  source "$_joins/variables.sh" 2>/dev/null # the head's, and not those of whoever called `scale`
fi
# shellcheck source=scripts/inherited.sh
source "${BASH_SOURCE[0]%/*}/inherited.sh"
attempt=$1 cluster=${1%/*/*} number=${1##*/} runtime=${BASH_SOURCE[0]%/*}
shift
# shellcheck source=scripts/outcome.sh
source "$runtime/outcome.sh"
# shellcheck source=scripts/restart.sh
source "$runtime/restart.sh"
# shellcheck source=scripts/withdraw.sh
source "$runtime/withdraw.sh"
# shellcheck source=/dev/null
source "$runtime/node.env"

is_wanted() {
  local before=$cluster/attempts/$((number - 1))
  [ -n "$_joins" ] && { [[ ! -e $_joins/outcome && ! -e $_joins/finished ]]; return; }
  ((number == 1)) && return
  [ -e "$before/started" ] && await_end_cause "$before"
  [ ! -e "$attempt/outcome" ] && goes_again "$before"
}

release_drained_nodes() {
  local node hosts=() marks=()
  rm -f "$attempt/shrink"
  for node in "$attempt"/nodes/*; do
    [[ ${node##*/} != 0 && -e $node/drained && -e $node/left && ! -e $node/released ]] || continue
    hosts+=("$(<"$node/name")") marks+=("$node/released")
  done
  ((${#hosts[@]})) || return
  # Only a job that launcher queued is its own to shrink.
  if [ -z "$queued" ] || answer=$(release_hosts "${hosts[@]}" 2>&1); then
    answer=''
  else
    answer=${answer:-refused}
  fi
  for node in "${marks[@]}"; do echo "$answer" >"$node.draft" && mv "$node.draft" "$node"; done
}

# Until a node has joined, only the scheduler knows that it was killed.
notice_killed_node() {
  local rank
  rank=$(killed_rank "$attempt")
  [ -z "$rank" ] || claim_outcome "$attempt" lost - "$rank" "the node was lost: its script was killed"
}

# A dead node never reports back, so FAN_OUT may wait for ever once the others have stopped.
watch_nodes() {
  local deadline=''
  while kill -0 "$1" 2>/dev/null; do
    [[ -n $_joins && -e $_joins/outcome ]] && claim_outcome "$attempt" stopped - - '' 0
    [[ -z $_joins$deadline && ! -e $attempt/ready.json ]] && notice_killed_node
    [ -z "$deadline" ] && [ -e "$attempt/outcome" ] && deadline=$((SECONDS + 60))
    [ -n "$deadline" ] && ((SECONDS > deadline)) && kill "$1"
    [[ -z $deadline && -e $attempt/shrink ]] && release_drained_nodes
    pause
  done
}

# shellcheck disable=SC2329 # by the trap
on_signal() {
  : >"$attempt/signalled" # the whole job, and not just one of its nodes
  claim_outcome "$attempt" signalled - - "the job was told to end"
  [ -z "$queued" ] || log_signal_sender
}

if ! is_wanted; then
  [ -n "$_joins" ] || withdraw_restarts "$cluster" "$number"
  claim_outcome "$attempt" stopped - - '' 0
  : >"$attempt/finished"
  exit 0
fi

# The nodes get the scheduler's signal too. Ending here first would cut their clean-up short.
trap on_signal TERM INT HUP
printf '%(%s)T\n' -1 >"$attempt/started"
(with_inherited exec bash "$runtime/variables.sh" "$attempt/variables.sh")
broadcast_artifact
with_inherited exec "$@" &
fan_out=$!
watch_nodes "$fan_out" &
watcher=$!
while kill -0 "$fan_out" 2>/dev/null; do
  wait "$fan_out"
  status=$?
done
kill "$watcher" 2>/dev/null
rm -f "$attempt/variables.sh"

kind=failed
[ -e "$attempt/ready.json" ] && kind=lost
claim_outcome "$attempt" "$kind" - - "the nodes ended (code ${status:-unknown}) and none said why"
read -r kind code _ <"$attempt/outcome"
if [ -n "$_joins" ]; then
  code=0 # each node says how it ended
else
  withdraw_worker_jobs "$cluster"
  # After a signal the scheduler may have yet to say why, so the next job decides.
  goes_again "$attempt" || { [ "$kind" = signalled ] && explains_signals_late; } ||
    withdraw_restarts "$cluster" "$number"
fi
: >"$attempt/finished"
if [[ -e $attempt/again && -z $queued ]]; then
  with_inherited exec bash "$cluster/allocations/$((number + 1)).sh"
fi
exit "${code:-125}"
