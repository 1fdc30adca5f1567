"""The Slurm bed inside the virtual machine; see bed/guest.sh."""

from contextlib import ExitStack, contextmanager

from places import Slurm

from vm.guest import Guest
from vm.image import guest_image

# The run's folder has programs that never change, so the guest may cache it. The test and the
# guest both write in the bed's own.
PREPARE = """run=$1 bed=$2
modprobe -a 9p 9pnet_virtio bridge fuse loop nfsd nfsv4 overlay squashfs veth
mkdir -p "$run" /srv/bed /mnt/{bed,cgroup,shm,systemd} /dev/dri
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro run "$run"
mount -t 9p -o trans=virtio,msize=512000,cache=mmap bed /mnt/bed
mount --bind /srv/bed "$bed"
for name in bed home work xdg; do mkdir "$bed/$name"; mount --bind /mnt/bed/$name "$bed/$name"; done
mount --rbind /sys/fs/cgroup /mnt/cgroup
mount --bind /dev/shm /mnt/shm; mount --bind /run/systemd /mnt/systemd
mknod -m 666 /dev/dri/renderD128 c 4 20; mknod -m 666 /dev/dri/renderD129 c 4 21
"""


class SlurmInGuest(Slurm):
    outside = None

    def open(self, cgroup_version="v2"):
        run_folder = self.installed.parent
        option = f"systemd.unified_cgroup_hierarchy={int(cgroup_version == 'v2')}"
        with ExitStack() as stack:
            guest = Guest(guest_image(), self.folder / "guest")
            self.guest = stack.enter_context(
                guest.running({"run": run_folder, "bed": self.folder}, option)
            )
            guest.shell(PREPARE, run_folder, self.folder)
            self.open_bed("slurm-bed", prefix=guest.prefix)
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()

    @contextmanager
    def without_cpu_binding(self):
        """Slurm otherwise binds the jobs of all the nodes to the same CPU, the guest's first."""
        script = 'sed -i "/^ConstrainCores/s/=.*/=$0/" /etc/slurm/cgroup.conf; scontrol reconfigure'
        self.as_root("login", "sh", "-ec", script, "no")
        try:
            yield
        finally:
            self.as_root("login", "sh", "-ec", script, "yes")
