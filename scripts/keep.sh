#!/bin/bash
# keep.sh SHELL_PID PREFIX FOLDER...
# Holds the folders that deploy.sh made until the shell ends, and then clears them.
set +eu
runtime=${BASH_SOURCE[0]%/*}
# shellcheck source=scripts/folders.sh
source "$runtime/folders.sh"
# shellcheck source=scripts/outcome.sh
source "$runtime/outcome.sh"
claimed_folders=("${@:3}")
door=$HOME/.local/state/launcher/jobs/${PBS_JOBID%%.*}.json
cd / || exit
trap '[ -z "$PBS_JOBID" ] || rm -f "$door"; clear_own_folders' EXIT
trap exit TERM INT HUP

if [[ -n $1 && -n $PBS_JOBID && -f $runtime/agent.pyz ]]; then
  "$2/bin/python" -I "$runtime/agent.pyz" door "$door" &
fi
while [ -d "$3" ] && kill -0 "$1" 2>/dev/null; do pause; done
