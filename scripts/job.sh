#!/bin/bash
# job.sh ATTEMPT FAN_OUT...
# Runs FAN_OUT, which starts node.sh on every node, and exits with the cluster's own code.
set +eu
# shellcheck source=scripts/inherited.sh
source "${BASH_SOURCE[0]%/*}/inherited.sh"
attempt=$1
shift
# shellcheck source=scripts/outcome.sh
source "${BASH_SOURCE[0]%/*}/outcome.sh"

# A dead node never reports back, so FAN_OUT may wait for ever once the others have stopped.
end_stragglers() {
  local deadline=''
  while kill -0 "$1" 2>/dev/null; do
    [ -z "$deadline" ] && [ -e "$attempt/outcome" ] && deadline=$((SECONDS + 60))
    [ -n "$deadline" ] && ((SECONDS > deadline)) && kill "$1"
    pause
  done
}

# The nodes get the scheduler's signal too. Ending here first would cut their clean-up short.
trap 'claim_outcome "$attempt" signalled - - "the job was told to end"' TERM INT HUP
: >"$attempt/started"
with_inherited exec "$@" &
fan_out=$!
end_stragglers "$fan_out" &
watcher=$!
while kill -0 "$fan_out" 2>/dev/null; do
  wait "$fan_out"
  status=$?
done
kill "$watcher" 2>/dev/null

claim_outcome "$attempt" failed - - "the nodes ended (code ${status:-unknown}) and none said why"
read -r _ code _ <"$attempt/outcome"
: >"$attempt/finished"
exit "${code:-125}"
