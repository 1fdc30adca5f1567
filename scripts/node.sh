#!/bin/bash
# node.sh ATTEMPT RANK NAME
# One node's whole life: stage the artifact, run the agent from it, and leave nothing behind.
# shellcheck disable=SC2154 # the settings come from node.env; see staging/node_bundle.py
set +eu # activation scripts read unset variables, and SHELLOPTS may have been exported
# shellcheck source=scripts/inherited.sh
source "${BASH_SOURCE[0]%/*}/inherited.sh"
attempt=$1 rank=$2 name=$3 runtime=${BASH_SOURCE[0]%/*} phase=staging
here=$attempt/nodes/$rank unpacker=$runtime/unpacker.tar
# shellcheck source=scripts/outcome.sh
source "$runtime/outcome.sh"
# shellcheck source=scripts/hooks.sh
source "$runtime/hooks.sh"
# shellcheck source=scripts/folders.sh
source "$runtime/folders.sh"
# shellcheck source=scripts/stage.sh
source "$runtime/stage.sh"
# shellcheck source=scripts/container.sh
source "$runtime/container.sh"
# shellcheck source=/dev/null
source "$runtime/node.env"

say() { printf '%(%H:%M:%S)T %s\n' -1 "$1"; }
notice() { say "$1" && echo "$1" >>"$here/notices"; }
# The end of an added or a draining node is its own, and not that of the whole job.
claim() {
  local whose=$attempt
  [[ -e $attempt/addition.json || -e $here/draining ]] && whose=$here
  claim_outcome "$whose" "$@"
}
fail() {
  say "$1"
  claim "${2:-failed}" "$phase" "$rank" "$1"
  exit 1
}

on_signal() {
  claim signalled "$phase" "$rank" "the node was told to end"
  [ -n "$agent" ] || exit 0
  kill "$agent" 2>/dev/null
}

finish() {
  trap '' TERM INT HUP
  kill "$watcher" 2>/dev/null
  # An agent that ended by itself has saved these.
  [ -n "$agent" ] && [ "$status" != 0 ] && cp -RT "$short/ray/session_latest/logs" "$here/ray"
  clear_own_folders
  rm -rf "$here/spill"
  say "cleared"
  [[ -e $here/draining || -e $here/outcome ]] && : >"$here/drained"
  : >"$here/left"
  [ ! -e "$here/drained" ] || : >"$attempt/shrink"
}

{ mkdir -p "$here" && echo "$name" >"$here/name"; } || fail "$name cannot write to the cluster's folder"
exec </dev/null >>"$here/log" 2>&1
agent='' status='' watcher=''
trap finish EXIT
trap on_signal TERM INT HUP

for tool in df find flock grep mktemp sha256sum tar; do
  command -v "$tool" >/dev/null || fail "this node has no $tool"
done
find_bases
clear_abandoned "${ram_bases[@]}" "${disk_bases[@]}"
clear_old_broadcasts

# Ray's socket paths add 91 characters to a base, and Linux allows 107. Python's add a few too.
claim_short 16 && short=$folder
claim_short 40 && temp=$folder
spill=$temp/spill
is_ram "$temp" && spill=$here/spill

copy=$temp/artifact
if [[ -O $LAUNCHER_COPY && ! -L $LAUNCHER_COPY ]] && mv "$LAUNCHER_COPY" "$copy"; then
  [ -n "$LAUNCHER_COPY_FAILED" ] || artifact=$copy
fi
unset LAUNCHER_COPY LAUNCHER_COPY_FAILED

say "staging $artifact"
# Until the agent runs, nobody else would notice that the cluster has ended elsewhere.
(
  drop_locks
  while kill -0 $$; do
    [ -e "$attempt/outcome" ] && kill $$
    pause
  done
) 2>/dev/null &
watcher=$!
stage
kill "$watcher" 2>/dev/null && wait "$watcher" 2>/dev/null
watcher=''
rm -f "$copy"
say "staged to $prefix"
staged=$folder staged_kb=0 store=$temp
is_ram "$staged" && staged_kb=$needs_kb
for base in "${ram_bases[@]}"; do
  measure "$base" && ((fs_free >= store_needs_kb)) && claim_folder "$base" && store=$folder && break
done
is_ram "$store" || notice "the object store is on local disk (${store%/*}): no ramdisk has room for it"

phase=starting
[ "$format" = sif ] && prepare_container
arguments=(
  --attempt "$attempt" --rank "$rank" --name "$name" --shell $$
  --staged-at "$prefix" --staged-kb "$staged_kb"
  --short "$short" --temp "$temp" --spill "$spill" --store "$store"
)
(
  drop_locks
  # shellcheck disable=SC2031 # for this subshell alone
  export LAUNCHER_NODE_DIR=$staged
  exec_python -I "$runtime/agent.pyz" agent "${arguments[@]}"
) &
agent=$!
while :; do
  wait "$agent"
  status=$?
  kill -0 "$agent" 2>/dev/null || break
done
[ -e "$attempt/ready.json" ] && phase=running
kind=failed
((status > 128)) && kind=lost
[ "$status" = 0 ] || fail "the node was lost: its agent ended with code $status" "$kind"
