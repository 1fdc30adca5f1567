# shellcheck shell=bash
# What slurm-bed does otherwise in its own virtual machine, where it may use the kernel freely.
# Slurm confines jobs with cgroups, /scratch is NFS, and each node's two GPUs are terminals that a
# cgroup can hide. n3 has the guest's own /dev/shm, which systemd-logind watches.
# shellcheck disable=SC2034 # for rack.sh
SLOW_POLL=0.5

configure_cgroups() {
  local version=v1
  [ ! -e /sys/fs/cgroup/cgroup.controllers ] || version=v2
  printf '%s\n' CgroupPlugin=cgroup/$version Constrain{Cores,Devices,RAMSpace,SwapSpace}=yes >"$STATE/etc/cgroup.conf"
  [ $version = v1 ] || echo IgnoreSystemd=yes >>"$STATE/etc/cgroup.conf"
  echo "NodeName=n[1-$NODES] Name=gpu Type=a100 File=/dev/dri/renderD[128-129]" >"$STATE/etc/gres.conf"
  sed -i -e '/^JobAcctGatherParams/d' -e 's,/linuxproc$,/cgroup,; s,task/none,task/cgroup,; s,gather/linux,gather/cgroup,' \
    -e "s/CPUs=48 .*Core=2/CPUs=$(nproc)/" "$STATE/etc/slurm.conf"
  echo MessageTimeout=60 >>"$STATE/etc/slurm.conf"
}

# Debian's Slurm puts a node's name into those of its cgroups, so the hosts can share one tree.
mount_cgroups() { mount --rbind /mnt/cgroup /sys/fs/cgroup; }

# Each host is a client with a cache of its own, and with NFS's default options.
mount_scratch() {
  if [ "$1" = login ]; then serve_scratch; fi
  await test -e "$STATE/nfs.up"
  mount -t nfs4 -o nosharecache login:/ /scratch
  if [ "$1" = n3 ]; then
    mount --bind /mnt/shm /dev/shm
    mkdir /run/systemd; mount --bind /mnt/systemd /run/systemd
  fi
}

serve_scratch() {
  mount -t nfsd nfsd /proc/fs/nfsd
  exportfs -o rw,async,fsid=0,root_squash,no_subtree_check "*:$BED/scratch"
  rpc.mountd --no-nfs-version 2 --no-nfs-version 3
  rpc.nfsd --no-nfs-version 3 --grace-time 10
  touch "$STATE/nfs.up"
}
