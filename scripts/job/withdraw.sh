# shellcheck shell=bash
# Cancels the jobs of a cluster that still wait in the queue. It needs hooks.sh and exists.sh.

# withdraw ID_FILE FOLDER. Cancels the job whose id and name are in ID_FILE, unless it has started in FOLDER.
withdraw() {
  local job name
  exists "$1" && read -r job name <"$1" || return
  exists "$2/started" || exists "$2/finished" || cancel_job "$job" "$name"
}

# withdraw_worker_jobs CLUSTER ATTEMPT_NUMBER. Folders are tried by number, since a listing may be stale.
withdraw_worker_jobs() {
  local number=0 folder joins
  while folder=$1/added/$((++number)) && [ -d "$folder" ]; do
    read -r joins <"$folder/joins"
    [ "$joins" = "$2" ] || continue
    withdraw "$folder/allocation.id" "$folder"
    exists "$folder/started" || rm -f "$folder/submit.variables"
  done
}

# withdraw_restarts CLUSTER AFTER. The last goes first, or it would be free to start.
withdraw_restarts() {
  local number=$2
  while [ -d "$1/attempts/$((number + 1))" ]; do ((++number)); done
  for (( ; number > $2; number--)); do
    withdraw_worker_jobs "$1" "$number"
    withdraw "$1/allocations/$number.id" "$1/attempts/$number"
    rm -f "$1/allocations/$number.variables"
  done
}
