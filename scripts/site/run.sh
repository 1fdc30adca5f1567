#!/bin/bash
# run.sh FOLDER
# Runs the command of FOLDER/order.json in its environment, on this host, and clears up after it.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py
set +eu
# shellcheck source=scripts/lib/inherited.sh
source "${BASH_SOURCE[0]%/*/*}/lib/inherited.sh"
# shellcheck source=scripts/stage/standalone.sh
source "${BASH_SOURCE[0]%/*/*}/stage/standalone.sh"
# shellcheck source=scripts/stage/container.sh
source "$runtime/stage/container.sh"
# shellcheck source=/dev/null
source "$runtime/node.env"

order=$1 command=''
echo $$ >"$order/pid"
trap 'status=$?; trap "" TERM INT HUP; clear_own_folders; echo $status >"$order/code"' EXIT
trap '[ -n "$command" ] && kill "$command" || exit 143' TERM HUP
trap '[ -n "$command" ] || exit 130' INT

find_bases
clear_abandoned "${ram_bases[@]}" "${disk_bases[@]}" >&2
ram_bases=("${disk_bases[@]}" "${ram_bases[@]}") # prefer disk, as a login node's RAM is shared
most_workers=8
claim_short 40 && temp=$folder
stage </dev/null
[ "$format" = sif ] && prepare_container
(
  drop_locks
  # shellcheck disable=SC2031 # for this subshell alone
  export LAUNCHER_NODE_DIR=$folder
  exec_python -I "$runtime/agent.pyz" run "$order/order.json"
) <&0 &
command=$!
while :; do
  wait "$command"
  status=$?
  kill -0 "$command" 2>/dev/null || exit "$status"
done
