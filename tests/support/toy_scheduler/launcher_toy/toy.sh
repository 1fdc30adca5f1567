# shellcheck shell=bash
# Overrides some of the functions in launcher's scripts/schedulers/hooks.sh, which describes them all.

cancel_job() { toyq cancel "$1"; }

end_cause() {
  case $(grep -s '^toyq: ' "$1/job.log") in
    *"out of time"*) echo walltime ;;
    *cancelled*) echo cancelled ;;
  esac
}

is_own_variable() { [[ $1 == TOYQ_* ]]; }
