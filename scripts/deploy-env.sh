# shellcheck shell=bash
# source deploy-env.sh ARTIFACT
# Unpacks a conda-pack tarball to this node's ramdisk and activates it, for as long as the shell lives.
# It needs the folders beside it, and no launcher, Python or conda.

if [ "${BASH_SOURCE[0]:-}" = "$0" ]; then
  echo "error: this changes your shell, so it has to be sourced: source $0 ARTIFACT" >&2
  exit 125
fi
_launcher_code=$(bash "$(dirname "${BASH_SOURCE[0]:-$0}")/stage/deploy.sh" "${1:-}" $$) || return
eval "$_launcher_code"
unset _launcher_code
