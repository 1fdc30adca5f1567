#!/bin/bash
# local-nodes.sh ATTEMPT COUNT
# What srun is to Slurm: starts every node, here all on this machine, and waits for them.
set +eu
trap : TERM INT HUP
for ((rank = 0; rank < $2; rank++)); do
  bash "${BASH_SOURCE[0]%/*}/node.sh" "$1" "$rank" "local-$rank" &
done
until wait; do :; done
