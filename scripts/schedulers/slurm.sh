# shellcheck shell=bash
# The hooks for Slurm. hooks.sh says what each is for.
# shellcheck disable=SC2154 # the settings come from node.env

# With this, Slurm's commands would use a token that has expired while the job was queued.
[ -z "$SLURM_JOB_ID" ] || unset SLURM_JWT

enclosing_job_id() { echo "$SLURM_JOB_ID"; }

job_hosts() {
  scontrol show hostnames "${SLURM_JOB_NODELIST:-$(squeue --noheader "--jobs=$1" --format=%N)}"
}

cancel_job() { env -u SCANCEL_STATE -u SCANCEL_PARTITION timeout 20 scancel --quiet "--name=$2" "$1"; }

find_job() (
  unset "${!SQUEUE_@}" SLURM_CLUSTERS
  timeout 20 squeue --noheader "--user=$UID" "--name=$1" --format=%i
)

submit_job() {
  local option log=$1/job.log hidden=()
  # The caller's SBATCH_QOS, say, would override a directive that the head's job did not have.
  while read -r option; do
    option=${option^^}
    hidden+=("--unset=SBATCH_${option//-/_}")
  done < <(sed -n 's/^#SBATCH --\([a-z-]*\).*/\1/p' "$1/job.sh")
  # In --output, % starts a pattern unless the name has a backslash.
  if [[ $log == *\\* ]]; then log=${log//\\/\\\\}; else log=${log//%/%%}; fi
  submit_once env "${hidden[@]}" sbatch --parsable "--chdir=${1%/*/*}" "--job-name=$2" "--output=$log" \
    "--time=$((($3 + 59) / 60))" "$1/job.sh"
}

try_submission() (
  for _name in $(compgen -e); do ! is_own_variable "$_name" || unset "$_name"; done
  timeout 20 sbatch --test-only "$1" 2>&1
)

release_hosts() {
  local kept
  kept=$(timeout 60 squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N | xargs scontrol show hostnames |
    grep -vxF "$(printf '%s\n' "$@")" | paste -sd,)
  [ -n "$kept" ] && timeout 60 scontrol update "JobId=$SLURM_JOB_ID" "NodeList=$kept" >/dev/null
}

end_cause() {
  local log
  log=$(tail -n 200 "$1/job.log" 2>/dev/null)
  if [[ $log =~ DUE\ TO\ TIME\ LIMIT ]]; then
    echo walltime
  elif [[ $log =~ DUE\ TO\ PREEMPTION ]]; then
    echo preempted
  elif [[ $log =~ DUE\ TO\ NODE\ FAILURE|Node\ failure\ on ]]; then
    echo lost
  elif [[ $log =~ oom.kill\ event|memory\ limit|Out\ Of\ Memory ]]; then
    echo memory
  elif [[ $log =~ \*\*\*\ JOB\ [0-9]+\ ON\ [^\ ]+\ CANCELLED ]]; then
    echo cancelled
  elif ! exists "$1/started" && lost_a_node_at_launch "$1"; then
    echo lost
  fi
}

# Such a job has written no log, so only Slurm can tell it from one that was cancelled.
lost_a_node_at_launch() {
  local job name answer
  read -r job name 2>/dev/null <"${1%/*/*}/allocations/${1##*/}.id" || return
  answer=$(timeout 20 squeue --noheader --states=all "--jobs=$job" "--name=$name" --format=%T 2>&1)
  [[ $answer == NODE_FAIL || $answer == BOOT_FAIL ]]
}

killed_rank() {
  local line
  line=$(grep -m1 -E '^srun: error: .*: tasks? [0-9]+.*: Killed' "$1/job.log")
  [[ $line =~ task.?\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"
}

# A node that gets no copy reads the artifact from shared storage.
broadcast_artifact() {
  ((sbcast_nodes && SLURM_JOB_NUM_NODES >= sbcast_nodes)) || return 0
  export LAUNCHER_COPY=/tmp/launcher-copy-$SLURM_JOB_ID-$RANDOM$RANDOM
  broadcast_whole &
  wait $! || export LAUNCHER_COPY_FAILED=1
  rm -f "$LAUNCHER_COPY-joined"
}

# sbcast takes one file, so pieces are joined on this node first.
broadcast_whole() {
  [ -n "$piece_store" ] || exec sbcast "$artifact" "$LAUNCHER_COPY"
  (cd "$piece_store" && umask 077 && set -C && cat "${piece_hashes[@]}" >"$LAUNCHER_COPY-joined") &&
    exec sbcast "$LAUNCHER_COPY-joined" "$LAUNCHER_COPY"
}

clear_old_broadcasts() {
  ((sbcast_nodes)) || return 0
  find /tmp -maxdepth 1 -name 'launcher-copy-*' -user "$UID" -mmin +60 -delete
}

node_shortfall() {
  local given
  IFS=, read -ra given <<<"$SLURM_STEP_GPUS"
  ((${#given[@]} && ${#given[@]} < gpus)) || return 0
  echo "Slurm gave this node's step ${#given[@]} of its $gpus GPUs
before 26.05.3, it does so inside an allocation whose CPUs are on fewer sockets than its GPUs
try: --gpus ${#given[@]}, an allocation made with --gres-flags=enforce-binding, or \`up\` outside one"
}

# This reads Slurm's files, as a question from every node would load its controller.
polled_memory() {
  local settings file=${SLURM_CONF:-/etc/slurm/slurm.conf}
  settings=$(grep -his '^[[:space:]]*JobAcctGatherParams' "$file" "${file%/*}"/*.conf | cut -d'#' -f1)
  case ${settings,,} in
  *noovermemorykill*) ;;
  *overmemorykill*) [[ ${settings,,} =~ noshare|usepss ]] && echo private || echo resident ;;
  esac
}

is_own_variable() { [[ $1 == SRUN_* || ($1 == SLURM* && $1 != SLURM_CONF*) ]]; }

warn_if_off_node() {
  [ -n "$SLURMD_NODENAME" ] ||
    echo "salloc has left this shell on $HOSTNAME; \`srun --pty bash\` takes you to the job's node"
}
