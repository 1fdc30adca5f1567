# shellcheck shell=bash
# What the beds share: a site with the hosts login, n1, n2 and n3, and a laptop that reaches only
# login, each in its own namespaces.
# On the site, `run` acts as alice, whose home ($BED/home) and /scratch/alice all hosts share, and
# the commands in $BED/state/bin come first on PATH, in login shells too. On the laptop it acts as
# bob, who sees nothing of $BED but his home ($BED/laptop), and no scheduler.
# They also share /scratch/small, which is easily filled, and /scratch/nfs. That is a stand-in for NFS:
# each host has its own view through bindfs, and remembers for an hour that a name was missing.
# BED_NODES gives Slurm's bed more nodes.
# Each host has its own /etc, /tmp and /var/tmp (on a disk), /dev/shm and process table, and the
# compute nodes have no zstd or Python. No route leads out, and the machine's own network, mounts, users and cgroups
# stay untouched.
#
# A bed sets SELF, BED and FOREIGN_COMMANDS (those its site must lack), defines configure_scheduler,
# start_scheduler HOST and await_scheduler, and calls rack_main. DOMAIN gives the hosts full names.
STATE=$BED/state NODES=${BED_NODES:-3}
mapfile -t HOSTS < <(echo login; seq -f n%g "$NODES")
NET=10.77.0 OUTER_NET=10.78.0 FAST_NET=10.79.0 USER_ID=4242
SLOW_POLL=$((NODES > 16 ? 2 : 0)).05 # or hundreds of waiting hosts would starve the rest
SYSTEM_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
SLURM_COMMANDS=(sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol sdiag sinfo sprio
  squeue sreport srun sshare sstat strigger)
PBS_COMMANDS=(pbs_attach pbs_release_nodes pbs_tmrsh pbsdsh pbsnodes qalter qdel qhold qmgr qrls qselect qsig qstat qsub)

child_of() { local pids; pids=$(<"/proc/$1/task/$1/children"); echo "${pids%% *}"; }
has_child() { [ -n "$(child_of "$1")" ]; }
await() { for _ in {1..600}; do "$@" 2>/dev/null && return; sleep "${POLL:-.05}"; done; echo "timed out: $*" >&2; return 1; }
reap() { set +e; while :; do sleep 3600 & wait $!; done; }  # pid 1 must collect orphans

# The rack is one outer namespace that holds the bridge and the hosts: it ends them all.
rack() {
  local pid
  pid=$(cat "$STATE/rack.pid" 2>/dev/null) && grep -qa "${SELF##*/}._rack" "/proc/$pid/cmdline" 2>/dev/null && child_of "$pid"
}

enter() {
  local rack host=$1 home=$BED/home path=$STATE/bin:$SYSTEM_PATH; shift
  if [ "$host" = laptop ]; then home=$BED/laptop path=$SYSTEM_PATH; fi
  rack=$(rack) || { echo "the bed is down" >&2; exit 1; }
  nsenter -t "$rack" -m -p nsenter -t "$(<"$STATE/$host.pid")" -m -p -n -u -i --wdns="$home" \
    env -i PATH="$path" LANG=C.UTF-8 "$@"
}

enter_as_user() {
  local host=$1 user=alice home=$BED/home; shift
  if [ "$host" = laptop ]; then user=bob home=$BED/laptop; fi
  enter "$host" HOME="$home" USER=$user setpriv --reuid $USER_ID --regid $USER_ID --init-groups "$@"
}

write_accounts() {
  local folder=$1 user=$2 home=$3
  { cat /etc/passwd; echo "$user:x:$USER_ID:$USER_ID::$home:/bin/bash"; } >"$folder/passwd"
  { cat /etc/group; echo "$user:x:$USER_ID:"; } >"$folder/group"
  # sshd without PAM takes `!` for a locked account, but not `*`.
  (umask 077; sed 's/:.*/:*:19000::::::/' "$folder/passwd" >"$folder/shadow")
}

configure_rack() {
  rm -rf "$STATE"; mkdir -p "$STATE"/{bin,log,profile.d,laptop/profile.d}
  install -d -o $USER_ID -g $USER_ID "$BED"/{home,laptop,scratch/{alice,small,nfs}}
  install -d -m 1777 "$STATE"/tmp-laptop "${HOSTS[@]/#/$STATE/tmp-}"
  mkdir -p /scratch  # only a mount point
  write_accounts "$STATE" alice "$BED/home"
  write_accounts "$STATE/laptop" bob "$BED/laptop"
  echo "127.0.0.1 localhost" >"$STATE/hosts"
  for i in "${!HOSTS[@]}"; do
    echo "$NET.$((10 + i)) ${DOMAIN:+${HOSTS[i]}.$DOMAIN }${HOSTS[i]}" >>"$STATE/hosts"
  done
  printf '%s\n' "127.0.0.1 localhost" "$OUTER_NET.1 login" "$OUTER_NET.2 laptop" >"$STATE/laptop/hosts"
  echo "export PATH=${STATE@Q}/bin:\$PATH" >"$STATE/profile.d/site.sh"
}

start_rack() {
  local -A pids
  local host
  mount -t tmpfs -o mode=1777,size=8m none "$BED/scratch/small"
  for host in "${HOSTS[@]}" laptop; do
    unshare -n -p -m -u -i -f --kill-child --mount-proc --propagation private "$SELF" _host "$host" &
    await has_child $!; pids[$host]=$(child_of $!)
  done
  ip link add br0 type bridge; ip link set br0 up
  for host in "${HOSTS[@]}"; do
    ip link add "v$host" type veth peer name eth0 netns "${pids[$host]}"; ip link set "v$host" master br0 up
  done
  ip link add eth1 netns "${pids[login]}" type veth peer name eth0 netns "${pids[laptop]}"
  for host in "${!pids[@]}"; do echo "${pids[$host]}" >"$STATE/$host.pid"; done
  reap
}

connect() { ip addr add "$2/24" dev "$1"; ip link set "$1" up; }

# A whiteout removes the name itself: bash's `command -v` reports even a file that cannot run.
remove_commands() {
  local folder name layer
  for folder in /usr/{,local/}{bin,sbin}; do
    layer=/run/whiteouts$folder
    for name; do
      if [ -e "$folder/$name" ]; then mkdir -p "$layer"; mknod "$layer/$name" c 0 0; fi
    done
    if [ -d "$layer" ]; then mount -t overlay -o "lowerdir=$layer:$folder" overlay "$folder"; fi
  done
}

# Beds that run side by side have the same user, and would find each other's node folders here.
# The run's own folder is in the machine's /var/tmp, and stays in sight.
separate_var_tmp() {
  local own=$STATE/var-tmp-$1 run
  install -d -m 1777 "$own"
  [[ $BED =~ ^/var/tmp/[^/]+ ]] || { mount --bind "$own" /var/tmp; return; }
  run=${BASH_REMATCH[0]}
  mkdir /run/kept "$own/${run##*/}"
  mount --rbind "$run" /run/kept
  mount --bind "$own" /var/tmp
  mount --move /run/kept "$run"
}

mount_cgroups() { mount -t tmpfs -o ro none /sys/fs/cgroup; }

mount_scratch() {
  mount --rbind "$BED/scratch" /scratch
  if ((NODES <= 3)) && command -v bindfs >/dev/null; then
    bindfs -o negative_timeout=3600,attr_timeout=0 "$BED/scratch/nfs" /scratch/nfs
  fi
}

prepare_host() {
  local host=$1 settings=$2
  hostname "$host"; await test -s "$STATE/$host.pid"; ip link set lo up
  mount -t sysfs -o ro sysfs /sys; mount_cgroups
  mount -t tmpfs -o mode=755 none /run
  mount -t tmpfs -o "mode=1777,size=${BED_RAMDISK:-4g}" none /dev/shm
  mount --bind "$STATE/tmp-$host" /tmp
  separate_var_tmp "$host"
  mkdir /run/{small,noexec,sshd}
  mount -t tmpfs -o mode=1777,size=100m none /run/small; mount -t tmpfs -o mode=1777,noexec none /run/noexec
  mknod -m 666 /run/fuse c 10 229; mount --bind /run/fuse /dev/fuse
  mkdir -p /run/etc/{changes,work}
  mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/changes,workdir=/run/etc/work overlay /etc
  for file in hosts passwd group shadow profile.d; do mount --bind "$settings/$file" /etc/$file; done
}

start_laptop() {
  prepare_host laptop "$STATE/laptop"
  connect eth0 $OUTER_NET.2
  remove_commands "${SLURM_COMMANDS[@]}" "${PBS_COMMANDS[@]}"
  mount -t tmpfs -o ro none /scratch
  mkdir /run/home; mount --bind "$BED/laptop" /run/home
  mount -t tmpfs -o mode=755 none "$BED"; mkdir "$BED/laptop"
  mount --bind /run/home "$BED/laptop"; umount /run/home
}

start_site_host() {
  local host=$1
  prepare_host "$host" "$STATE"
  for i in "${!HOSTS[@]}"; do
    if [ "${HOSTS[i]}" = "$host" ]; then connect eth0 "$NET.$((10 + i))"; fi
  done
  remove_commands "${FOREIGN_COMMANDS[@]}"
  mount_scratch "$host"
  for folder in "$BED/laptop" "$STATE/tmp-laptop"; do mount -t tmpfs -o ro,mode=0 none "$folder"; done
  if [ "$host" = login ]; then
    connect eth1 $OUTER_NET.1
    echo 0 >/proc/sys/net/ipv4/ip_forward  # a new network namespace inherits the machine's value
  else
    for tool in /usr/bin/{zstd,python3} /usr/local/bin/{python3,micromamba}; do
      if [ -e "$tool" ]; then mount --bind /dev/null "$tool"; fi
    done
  fi
  start_scheduler "$host"
}

start_host() {
  READY=$STATE/$1.ready; trap 'echo failed >"$READY"' EXIT
  exec 3>"$READY"  # opened first, since the laptop loses sight of it
  if [ "$1" = laptop ]; then start_laptop; else start_site_host "$1" 3>&-; fi
  echo ready >&3; exec 3>&-
  reap
}

bed_up() {
  rack >/dev/null && { echo "the bed is already up" >&2; exit 1; }
  configure_rack; configure_scheduler
  env -i PATH=$SYSTEM_PATH BED="$BED" BED_NODES="$NODES" BED_RAMDISK="${BED_RAMDISK:-}" \
    setsid unshare -n -p -m -f --kill-child --mount-proc --propagation private "$SELF" _rack </dev/null >"$STATE/log/rack.log" 2>&1 &
  echo $! >"$STATE/rack.pid"
  for host in "${HOSTS[@]}" laptop; do
    if ! { await test -s "$STATE/$host.ready" && grep -q ready "$STATE/$host.ready"; }; then
      cat "$STATE/log/rack.log" >&2; bed_down; exit 1
    fi
  done
  await_scheduler
}

bed_down() {
  local init
  init=$(rack) || return 0
  kill -KILL "$(<"$STATE/rack.pid")"; await test ! -e "/proc/$init"; rm -f "$STATE"/*.pid
}

# fast_network up|down. A second network between the nodes, whose interfaces are called ib0.
fast_network() {
  local i in_rack=(nsenter -t "$(rack)" -m -p -n)
  if [ "$1" = up ]; then "${in_rack[@]}" ip link add br1 up type bridge; else "${in_rack[@]}" ip link delete br1; fi
  for ((i = 1; i <= NODES; i++)); do
    if [ "$1" = down ]; then enter "n$i" ip link delete ib0; continue; fi
    "${in_rack[@]}" ip link add "fn$i" master br1 up type veth peer name ib0 netns "$(<"$STATE/n$i.pid")"
    enter "n$i" ip address add "$FAST_NET.$((10 + i))/24" dev ib0
    enter "n$i" ip link set ib0 up
  done
}

rack_main() {
  case ${1:-} in
  up) POLL=$SLOW_POLL bed_up ;;
  down) bed_down ;;
  run) enter_as_user "${@:2}" ;;
  fast-network) fast_network "$2" ;;
  restart) restart_scheduler ;;
  root) enter "${@:2}" ;;
  _rack) start_rack ;;
  _host) POLL=$SLOW_POLL start_host "$2" ;;
  *) sed -n '2,/^set /s/^# //p' "$SELF"; exit 2 ;;
  esac
}
