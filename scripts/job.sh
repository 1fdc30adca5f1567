#!/bin/bash
# job.sh ATTEMPT FAN_OUT...
# Runs FAN_OUT, which starts node.sh on every node, and exits with the cluster's own code.
# ATTEMPT is the folder of an attempt, or of the nodes that `scale` adds to one.
# shellcheck disable=SC2154 # the settings come from node.env, which launcher/runtime.py writes
set +eu
if _joins=$(sed -n 's/^  "attempt": \([0-9]*\).*/\1/p' "$1/addition.json" 2>/dev/null); then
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
# shellcheck source=scripts/scheduler.sh
source "$runtime/scheduler.sh"
# shellcheck source=/dev/null
source "$runtime/node.env"

is_wanted() {
  local before=$cluster/attempts/$((number - 1)) deadline=$((SECONDS + 30))
  [ -n "$_joins" ] && { [[ ! -e $_joins/outcome && ! -e $_joins/finished ]]; return; }
  ((number == 1)) && return
  # PBS lets a job start before it has delivered the output of the one that it waited for.
  while [[ $scheduler == pbs && -e $before/started && ! -e $before/again ]] && ((SECONDS < deadline)); do
    [ -e "$cluster/allocations/$((number - 1)).submit/pbs.out" ] && break
    pause
  done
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
  if answer=$(release_hosts "${hosts[@]}" 2>&1); then answer=''; else answer=${answer:-refused}; fi
  for node in "${marks[@]}"; do echo "$answer" >"$node.draft" && mv "$node.draft" "$node"; done
}

# Until a node has joined, only srun knows that it was killed.
notice_killed_node() {
  [[ $(grep -m1 -E '^srun: error: .*: tasks? [0-9]+.*: Killed' "$attempt/job.log") =~ task.?\ ([0-9]+) ]] &&
    claim_outcome "$attempt" lost - "${BASH_REMATCH[1]}" "the node was lost: its script was killed"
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
  note_who_ends_us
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
  withdraw_additions "$cluster"
  # After a signal the scheduler may have yet to say why, so the next job decides.
  goes_again "$attempt" || [[ $kind == signalled && $scheduler == pbs ]] ||
    withdraw_restarts "$cluster" "$number"
fi
: >"$attempt/finished"
if [[ -e $attempt/again && -z $scheduler ]]; then
  with_inherited exec bash "$cluster/allocations/$((number + 1)).sh"
fi
exit "${code:-125}"
