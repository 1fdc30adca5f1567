#!/bin/bash
# probe.sh FOLDER RANK NAME
# Writes a report on this node for diagnostics/node_checks.py, and leaves no files on the node.
# shellcheck disable=SC2154 # the settings come from probe.env
set +eu
here=$1 rank=$2 name=$3 runtime=${BASH_SOURCE[0]%/*/*} listener=''
# shellcheck source=scripts/stage/folders.sh
source "$runtime/stage/folders.sh"
# shellcheck source=scripts/schedulers/hooks.sh
source "$runtime/schedulers/hooks.sh"
# shellcheck source=scripts/node/logind.sh
source "$runtime/node/logind.sh"
# shellcheck source=scripts/stage/stage.sh
source "$runtime/stage/stage.sh"
# shellcheck source=scripts/doctor/probe-notes.sh
source "$runtime/doctor/probe-notes.sh"
# shellcheck source=/dev/null
source "$runtime/probe.env"
export LC_ALL=C

probe_system() {
  local tool
  note machine "$(uname -m)"
  note libc "$(getconf GNU_LIBC_VERSION 2>/dev/null)"
  for tool in df find flock grep mktemp sha256sum tar; do
    command -v "$tool" >/dev/null || note missing "$tool"
  done
}

# probe_bases KIND BASE...
probe_bases() {
  local base in_ram runs
  for base in "${@:2}"; do
    claim_folder "$base" || continue
    in_ram=0 runs=0
    is_ram "$base" && in_ram=1
    can_run_programs "$folder" && runs=1
    note "$1" "$base" "${fs_free:-0}" "$in_ram" "$runs"
  done
}

probe_apptainer() {
  local program said
  program=$(type -P apptainer || type -P singularity) || return
  local -x APPTAINER_CONFIGDIR=$here/apptainer.$rank
  said=$(timeout 10 "$program" --version 2>&1) || { note_lines apptainer-error "$program: $said" && return; }
  note_lines apptainer "$said"
  grep -q '_SUID_INSTALL=1' <(timeout 10 "$program" buildcfg 2>/dev/null) && note setuid
  [[ -r /dev/fuse && -w /dev/fuse ]] && note fuse
  note user-namespaces "$(cat /proc/sys/user/max_user_namespaces 2>/dev/null)"
}

# Sets `own` to this node's addresses, and `offered` to those that Ray would choose from.
probe_addresses() {
  local device address
  own=() offered=()
  while read -r _ device _ address _; do
    address=${address%/*}
    [[ $address == 127.* && $device != "$interface" ]] && continue
    note address "$device" "$address"
    own+=("$address")
    [[ -z $interface || $device == "$interface" ]] && offered+=("$address")
  done < <(PATH+=:/usr/sbin:/sbin && ip -4 -o address show up 2>/dev/null)
  ((${#own[@]})) && return
  # Without `ip`, the addresses are known but their interfaces are not.
  read -ra own < <(hostname -I 2>/dev/null | grep -oE '\b[0-9]+(\.[0-9]+){3}\b' | xargs)
  offered=("${own[@]}")
  # A cluster runs on the loopback address if there is no other, which serves nodes on one host.
  ((${#own[@]})) || own=(127.0.0.1) offered=(127.0.0.1)
  [[ -n $interface && -e /sys/class/net/$interface ]] && note address "$interface" ''
}

# Listens on a port and publishes it for the other nodes. It uses perl, as bash cannot listen.
start_listener() {
  local port='' from
  # shellcheck disable=SC2016 # for perl
  exec {from}< <(drop_locks && exec perl -MIO::Socket::INET -e 'alarm 60; $| = 1;
    $server = IO::Socket::INET->new(Listen => 8) or exit; print $server->sockport, "\n";
    while ($guest = $server->accept) { print $guest "$ARGV[0]\n"; close $guest }' "$name" 2>/dev/null)
  listener=$!
  read -rt 10 -u "$from" port
  echo "$name ${port:-none} ${offered[*]}" >>"$here/listener.$rank"
}

# await_line FILE PATTERN DEADLINE. Reopens the file each time, so that NFS shows new lines.
await_line() {
  until grep -qs "$2" "$1"; do
    ((SECONDS < $3)) && sleep 0.2 || return
  done
}

# knock NAME PORT ADDRESS. Tries to connect. If the peer has no listener, a refused connection
# still shows that it is reachable.
knock() {
  local said port=${2/none/$((32768 + RANDOM % 28000))}
  # shellcheck disable=SC2016 # for the shell inside
  said=$(timeout 5 bash -c 'read -r name <"/dev/tcp/$0/$1" && echo "$name"' "$3" "$port" 2>&1)
  case $said in
  "$1") said=reached ;;
  '') said="no answer" ;;
  *refused) [ "$2" = none ] && said=present || said=refused ;;
  */dev/tcp/*) said=${said##*: } ;;
  *) said="another host" ;;
  esac
  note answer "$3" "$said"
}

# Each node connects to the next one, on all of that node's addresses at once.
probe_network() {
  local peer_file=$here/listener.$(((rank + 1) % count)) peer port addresses address others='' calls=()
  await_line "$peer_file" . 20 && read -r peer port addresses <"$peer_file" || return
  note peer "$peer"
  # An address that both nodes have is usually a container bridge's. If the peer has no other,
  # the two may be on one host.
  for address in $addresses; do
    [[ " ${own[*]} " == *" $address "* ]] || others+=" $address"
  done
  for address in ${others:-$addresses}; do
    knock "$peer" "$port" "$address" &
    calls+=($!)
  done
  ((${#calls[@]})) && wait "${calls[@]}"
  echo called >>"$peer_file"
}

# An autoscaling head submits jobs from the first node of its own.
probe_submission() {
  local said
  if said=$(try_submission "$here/job.sh"); then note submits; else note_lines submit-error "${said:0:300}"; fi
}

finish() {
  trap '' TERM INT HUP
  [ -n "$listener" ] && kill "$listener" 2>/dev/null
  clear_own_folders
  # After a signal, pbs-nodes.sh waits for this file.
  [ ! -d "$here/nodes/$rank" ] || : >"$here/nodes/$rank/left"
}

exec </dev/null >>"$here/report.$rank" || exit
trap finish EXIT
trap 'exit 1' TERM INT HUP
note node "$name"
probe_addresses
((count > 1)) && start_listener && probe_network
probe_system
probe_limits
find_bases
probe_bases ramdisk "${ram_bases[@]}"
probe_bases disk "${disk_bases[@]}"
logout_clears_shm && note remove-ipc
probe_apptainer
((gpus)) && probe_gpus
for library in "${libraries[@]}"; do
  [ -e "$(expanded "$library")" ] || note missing-library "$library"
done
[[ $rank == 0 && -n $queued ]] && probe_submission
note end
# Keep listening until the previous node has tried to connect.
((count == 1)) || await_line "$here/listener.$rank" '^called$' 30 || true
