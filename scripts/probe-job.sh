#!/bin/bash
# The job of `launcher doctor --deep`: starts probe.sh on each node, the way that a cluster starts.
# shellcheck disable=SC2154 # the settings come from probe.env, which launcher/checkup/probe.py writes
set +eu
here=${BASH_SOURCE[0]%/*}
# shellcheck source=/dev/null
source "$here/probe.env"

# shellcheck disable=SC2016 # for the shell on each node
case $backend in
slurm)
  options=("--nodes=$count" "--ntasks=$count" --ntasks-per-node=1 "--cpus-per-task=$cpus")
  ((gpus)) && options+=("--gres=gpu:$gpus")
  [ -n "$within" ] && options+=("--jobid=$within" --overlap)
  unset SLURM_{GPUS_PER_TASK,TRES_PER_TASK,TRES_BIND,GPU_BIND,NTASKS_PER_NODE}
  nodes=${SLURM_JOB_NODELIST:-$(squeue --noheader "--jobs=$within" --format=%N)}
  scontrol show hostnames "$nodes" | head -n "$count" >"$here/given"
  exec srun "${options[@]}" --chdir=/ --kill-on-bad-exit=0 --wait=0 --mpi=none --export=ALL \
    bash -c 'exec bash "$0" "$SLURM_PROCID" "$SLURMD_NODENAME"' "$here/probe.sh"
  ;;
pbs)
  cut -d. -f1 "$PBS_NODEFILE" | uniq | head -n "$count" >"$here/given"
  bash "$here/variables.sh" "$here/loaded.sh" || exit
  # shellcheck source=/dev/null
  type -P pbsdsh >/dev/null || { source "${PBS_CONF_FILE:-/etc/pbs.conf}" && PATH+=:$PBS_EXEC/bin; }
  # There is a task for each line of the node file, which may repeat a host.
  exec pbsdsh -- /bin/bash -c '((PBS_NODENUM < $1)) && mkdir "$0/taken.$PBS_NODENUM" 2>/dev/null || exit 0
    source "$0/loaded.sh"; exec bash "$0/probe.sh" "$PBS_NODENUM" "${HOSTNAME%%.*}"' "$here" "$count"
  ;;
*)
  echo "$HOSTNAME" >"$here/given"
  exec bash "$here/probe.sh" 0 "$HOSTNAME"
  ;;
esac
