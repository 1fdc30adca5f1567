# shellcheck shell=bash
# The hooks for PBS. hooks.sh says what each is for.

enclosing_job_id() { echo "$PBS_JOBID"; }

job_hosts() { cut -d. -f1 "$PBS_NODEFILE" | uniq; }

cancel_job() { timeout 20 qselect -N "$2" | grep -q "^${1%%.*}\b" && timeout 20 qdel "$1"; } 2>/dev/null

find_job() {
  local job
  job=$(timeout 20 qselect -u "$(id -un)" -N "$1") || return
  [ -z "$job" ] || echo "$job $(timeout 20 qstat -fw "$job" 2>/dev/null | sed -n 's/^ *comment = //p')"
}

# Without job history, -x is an error.
job_summary() {
  { timeout 20 qstat -fw "$1" || timeout 20 qstat -xfw "$1"; } | grep -E '^ *(Exit_status|substate|comment) = '
}

# PBS has no trial run, so the job is held and deleted.
try_submission() {
  local said
  said=$(unset TMPDIR && timeout 20 qsub -f -h -o /dev/null "$1" 2>&1) || { echo "$said" && return 1; }
  timeout 20 qdel "${said##*$'\n'}" 2>&1
}

release_hosts() { timeout 60 pbs_release_nodes -j "$PBS_JOBID" "$@"; }

# PBS says who ended a job only while the job lasts. Its scheduler does so to preempt one.
log_signal_sender() { timeout 3 qstat -fw "$PBS_JOBID" 2>/dev/null | grep -o 'terminated by .*'; }

is_own_variable() { [[ $1 == NCPUS || ($1 == PBS_* && $1 != PBS_O_WORKDIR) ]]; }

needs_job_shell() { return 0; }
