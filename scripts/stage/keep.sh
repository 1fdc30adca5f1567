#!/bin/bash
# keep.sh SHELL_PID PREFIX FOLDER...
# Holds the locks on the folders that deploy.sh made until the shell ends, and then removes them.
set +eu
runtime=${BASH_SOURCE[0]%/*/*}
# shellcheck source=scripts/stage/folders.sh
source "$runtime/stage/folders.sh"
# shellcheck source=scripts/lib/outcome.sh
source "$runtime/lib/outcome.sh"
claimed_folders=("${@:3}")
# shellcheck source=scripts/schedulers/hooks.sh
source "$runtime/schedulers/hooks.sh"
server_file='' # tells `launcher dashboard --job` how to get a shell in this job
if load_enclosing_scheduler && needs_job_shell; then
  job=$(enclosing_job_id)
  server_file=$HOME/.local/state/launcher/jobs/${job%%.*}.json
fi
cd / || exit
trap '[ -z "$server_file" ] || rm -f "$server_file"; clear_own_folders' EXIT
trap exit TERM INT HUP

if [[ -n $1 && -n $server_file && -f $runtime/agent.pyz ]]; then
  "$2/bin/python" -I "$runtime/agent.pyz" door "$server_file" &
fi
while [ -d "$3" ] && kill -0 "$1" 2>/dev/null; do pause 1; done
