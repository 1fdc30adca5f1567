#!/bin/bash
# variables.sh FILE
# Saves the caller's variables, functions and umask as code to source. Some schedulers pass none of
# them on to a job, and added nodes need the head's.
set +eu
# shellcheck source=scripts/lib/surroundings.sh
source "${BASH_SOURCE[0]%/*/*}/lib/surroundings.sh"
leave_enclosing_cluster
(umask 077 && : >"$1") || exit
{
  declare -fx
  umask -p
  # shellcheck source=scripts/schedulers/hooks.sh
  source "${BASH_SOURCE[0]%/*/*}/schedulers/hooks.sh"
  for _name in $(compgen -e); do
    case $_name in
    # These belong to a job, a host or a shell, and each has its own.
    *_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL | ZE_AFFINITY_MASK) ;;
    TMPDIR | HOST | HOSTNAME | PWD | OLDPWD | SHLVL | SHELLOPTS | BASHOPTS | _) ;;
    *) is_own_variable "$_name" || declare -p "$_name" ;;
    esac
  done
} >>"$1"
