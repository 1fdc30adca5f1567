# shellcheck shell=bash
# Overrides some of the functions in launcher's scripts/schedulers/hooks.sh, which describes them all.

cancel_job() { toyq cancel "$1"; }

is_own_variable() { [[ $1 == TOYQ_* ]]; }
