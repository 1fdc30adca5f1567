#!/bin/bash
# variables.sh FILE
# Saves the caller's variables, functions and umask as code to source: PBS passes on none, and
# added nodes need the head's.
set +eu
(umask 077 && : >"$1") || exit
{
  for _name in $(compgen -e); do
    case $_name in
    PBS_O_WORKDIR) declare -p "$_name" ;;
    # These belong to a job, a host or a shell, and each has its own.
    SLURM_CONF*) declare -p "$_name" ;;
    SLURM* | SRUN_* | GPU_DEVICE_ORDINAL | ZE_AFFINITY_MASK) ;;
    PBS_* | TMPDIR | NCPUS | *_VISIBLE_DEVICES | HOST | HOSTNAME | PWD | OLDPWD | SHLVL | _) ;;
    SHELLOPTS | BASHOPTS) ;;
    *) declare -p "$_name" ;;
    esac
  done
  declare -fx
  umask -p
} >>"$1"
