#!/bin/bash
# local-nodes.sh ATTEMPT COUNT FIRST
# What srun is to Slurm: starts every node, here all on this machine, and waits for them.
set +eu
# shellcheck source=scripts/inherited.sh
source "${BASH_SOURCE[0]%/*}/inherited.sh"
trap : TERM INT HUP
for ((rank = 0; rank < $2; rank++)); do
  with_inherited exec bash "${BASH_SOURCE[0]%/*}/node.sh" "$1" "$rank" "local-$(($3 + rank))" &
done
until wait; do :; done
