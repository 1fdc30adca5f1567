#!/bin/bash
# watch-node.sh ATTEMPT NODE_SCRIPT_PID RANK LOCAL_FOLDER
# Runs beside node.sh, and ends the node if it does not start in time or its agent freezes.
# In LOCAL_FOLDER, node.sh names its present step, and the agent keeps touching `heartbeat`.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py
# shellcheck source=scripts/lib/watchdog.sh
source "${BASH_SOURCE[0]%/*/*}/lib/watchdog.sh"
rank=$3 step_file=$4/step heartbeat=$4/heartbeat last_look=$4/heartbeat-seen
trap 'kill -KILL $! 2>/dev/null; exit' ALRM # node.sh has finished, and no `sleep` may outlive it

# end_node [KIND PHASE MESSAGE]
end_node() {
  if (($#)); then
    echo "$3"
    claim_node_outcome "$attempt" "$1" "$2" "$rank" "$3"
  fi
  kill -ALRM "$watched"
  while tick 1; do :; done
  exit
}

# next_pause WANTED DEADLINE. Each look starts a program and may list shared storage, so they are
# up to 5 s apart. None is put off beyond the deadline.
next_pause() {
  seconds=$(($1 < 5 ? $1 : 5))
  ((ticks + seconds <= $2)) || seconds=$(($2 - ticks))
  ((seconds > 0)) || seconds=1
}

while next_pause $((1 + ticks / 2)) "$start_timeout" && tick "$seconds" && [ ! -e "$heartbeat" ]; do
  # Until the agent runs, nobody else would notice that the cluster has ended elsewhere.
  exists "$attempt/outcome" && end_node
  if ((ticks > start_timeout)); then
    read -r phase step <"$step_file"
    end_node failed "${phase:-staging}" "$(overdue "$start_timeout" "this node is still ${step:-staging}")"
  fi
done

# This comes a little before the other nodes' own deadline, since it can say more.
patience=$((lost_timeout * 9 / 10))
ticks=0
while next_pause $((patience / 10)) "$patience" && tick "$seconds"; do
  if [ ! -e "$heartbeat" ]; then # an update is starting the next agent
    ((ticks <= start_timeout)) || { ticks=0 && kill -ALRM "$watched"; }
  elif [[ $heartbeat -nt $last_look ]]; then
    ticks=0
    : 2>/dev/null >"$last_look"
  elif ((ticks > 1 && ticks >= patience)); then
    phase=starting
    exists "$attempt/ready.json" && phase=running
    end_node lost "$phase" "the node was lost: its agent is frozen"
  fi
done
