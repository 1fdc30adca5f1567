#!/bin/bash
# local-nodes.sh FOLDER COUNT FIRST SCRIPT PREFIX
# Runs SCRIPT once for each of COUNT nodes on this machine, named from PREFIX-FIRST on, and waits.
set +eu
# shellcheck source=scripts/lib/inherited.sh
source "${BASH_SOURCE[0]%/*/*}/lib/inherited.sh"
trap : TERM INT HUP
for ((rank = 0; rank < $2; rank++)); do
  with_inherited exec bash "$4" "$1" "$rank" "$5-$(($3 + rank))" &
done
until wait; do :; done
