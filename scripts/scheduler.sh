# shellcheck shell=bash
# What a running job asks of its own scheduler. Where nodes may not, the next client does it.
# shellcheck disable=SC2154 # `scheduler` comes from node.env

# Cancels the job in the allocation file $1, unless the attempt or addition $2 has started.
withdraw() {
  local job
  job=$(sed -n 's/^  "job": "\([^"]*\)".*/\1/p' "$1" 2>/dev/null)
  [[ -n $job && ! -e $2/started ]] || return 0
  case $scheduler in
  slurm) env -u SCANCEL_STATE -u SCANCEL_PARTITION timeout 20 scancel --quiet "$job" ;;
  pbs) timeout 20 qdel "$job" 2>/dev/null ;;
  esac
}

# Folders are tried by number, since a listing may be stale.
withdraw_additions() {
  local number=0
  while [ -d "$1/added/$((++number))" ]; do
    withdraw "$1/added/$number/allocation.json" "$1/added/$number"
  done
}

# withdraw_restarts CLUSTER AFTER. The last goes first, or it would be free to start.
withdraw_restarts() {
  local number=$2
  while [ -d "$1/attempts/$((number + 1))" ]; do ((++number)); done
  for (( ; number > $2; number--)); do
    withdraw "$1/allocations/$number.json" "$1/attempts/$number"
    rm -f "$1/allocations/$number.variables"
  done
}

# Gives these hosts back while the job goes on. The one that runs the job script cannot go.
release_hosts() {
  local kept
  case $scheduler in
  slurm)
    kept=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N | xargs scontrol show hostnames |
      grep -vxF "$(printf '%s\n' "$@")" | paste -sd,)
    [ -n "$kept" ] && scontrol update "JobId=$SLURM_JOB_ID" "NodeList=$kept" >/dev/null
    ;;
  pbs) pbs_release_nodes -j "$PBS_JOBID" "$@" ;;
  esac
}

# Has Slurm pass the artifact from node to node. Without a copy, a node reads shared storage.
broadcast_artifact() {
  [ "$scheduler" = slurm ] && ((sbcast_nodes && SLURM_JOB_NUM_NODES >= sbcast_nodes)) || return 0
  export LAUNCHER_COPY=/tmp/launcher-copy-$SLURM_JOB_ID-$RANDOM$RANDOM
  sbcast "$artifact" "$LAUNCHER_COPY" &
  wait $! || export LAUNCHER_COPY_FAILED=1
}

# Only while the job lasts does PBS say who ended it, and its scheduler does so to preempt.
note_who_ends_us() {
  [ "$scheduler" = pbs ] && timeout 3 qstat -fw "$PBS_JOBID" 2>/dev/null | grep -o 'terminated by .*'
}
