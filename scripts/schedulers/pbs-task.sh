#!/bin/bash
# pbs-task.sh FOLDER COUNT SCRIPT
# pbsdsh starts this for each line of the node file, which may repeat a host.
# Only the first task on each host goes on to run SCRIPT.
set +eu
((PBS_NODENUM < $2)) || exit 0
mkdir "$1/nodes/$PBS_NODENUM" 2>/dev/null || { [ -d "$1/nodes/$PBS_NODENUM" ]; exit; }
unset OMP_NUM_THREADS
# shellcheck source=/dev/null
source "$1/variables.sh"
exec bash "$3" "$1" "$PBS_NODENUM" "${HOSTNAME%%.*}"
