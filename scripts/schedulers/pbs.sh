# shellcheck shell=bash
# The hooks for PBS. hooks.sh says what each is for.

enclosing_job_id() { echo "$PBS_JOBID"; }

job_hosts() { cut -d. -f1 "$PBS_NODEFILE" | uniq; }

cancel_job() { timeout 20 qselect -N "$2" | grep -q "^${1%%.*}\b" && timeout 20 qdel "$1"; } 2>/dev/null

find_job() { timeout 20 qselect -u "$(id -un)" -N "$1"; }

submit_job() {
  (umask 077 && cp "${attempt:?}/variables.sh" "$1/submit.variables") || return
  # shellcheck disable=SC2016 # for the shell inside
  submit_once env ${PBS_CONF_FILE:+"PBS_CONF_FILE=$PBS_CONF_FILE"} bash -c 'cd "$0" && exec "$@"' "$1/submit" \
    qsub -f -o pbs.out -N "$2" -l "walltime=$3" "$1/job.sh"
}

# PBS has no trial run, so the job is held and deleted.
try_submission() {
  local said
  said=$(unset TMPDIR && timeout 20 qsub -f -h -o /dev/null "$1" 2>&1) || { echo "$said" && return 1; }
  timeout 20 qdel "${said##*$'\n'}" 2>&1
}

release_hosts() { timeout 60 pbs_release_nodes -j "$PBS_JOBID" "$@"; }

# pbs_output ATTEMPT. Prints the path of PBS's own copy of the job's output.
pbs_output() { echo "${1%/*/*}/allocations/${1##*/}.submit/pbs.out"; }

end_cause() {
  local log
  log=$(tail -qn 200 "$1/job.log" "$(pbs_output "$1")" 2>/dev/null)
  if [[ $log =~ job\ killed:\ walltime ]]; then
    echo walltime
  elif [[ $log =~ terminated\ by\ Scheduler@ ]]; then
    echo preempted
  elif [[ $log =~ requested\ job\ die ]]; then
    echo lost
  elif [[ $log =~ job\ killed:\ [a-z]*mem|Cgroup\ mem ]]; then
    echo memory
  elif [[ $log =~ terminated\ by ]]; then
    echo cancelled
  fi
}

# PBS lets a job start before it has delivered the output of the one that it waited for.
await_end_cause() {
  local deadline=$((SECONDS + 30))
  while ! exists "$1/again" && ! exists "$(pbs_output "$1")" && ((SECONDS < deadline)); do
    pause
  done
}

explains_signals_late() { return 0; }

# PBS says who ended a job only while the job lasts. Its scheduler does so to preempt one.
log_signal_sender() { timeout 3 qstat -fw "$PBS_JOBID" 2>/dev/null | grep -o 'terminated by .*'; }

is_own_variable() { [[ $1 == NCPUS || ($1 == PBS_* && $1 != PBS_O_WORKDIR) ]]; }

needs_job_shell() { return 0; }
