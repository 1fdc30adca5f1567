"""The disk, the kernel and the initramfs of the tests' virtual machine, from Debian's packages."""

import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock
from helpers import DOWNLOADS, SYSTEM_PATH, needs, output_of

PACKAGES = """busybox-static dbus fuse3 iproute2 kmod libpam-systemd libstdc++6 munge
nfs-kernel-server openssh-server openssl procps slurm-client slurmctld slurmd systemd-sysv tzdata"""
# The tests start what they need themselves.
MASKED = """apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service getty.target munge.service
nfs-client.target nfs-server.service rpcbind.service rpcbind.socket slurmctld.service
slurmd.service"""
BOOT_MODULES = ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4"]
INIT = """#!/busybox sh
for module in /*.ko; do /busybox insmod $module; done
/busybox mkdir -p /dev /root
/busybox mount -t devtmpfs none /dev
/busybox mount -t ext4 -o nobarrier /dev/vda /root
exec /busybox switch_root /root /sbin/init
"""
FILES = {
    "etc/launcher-guest": "",
    "etc/hostname": "guest",
    "etc/hosts": "127.0.0.1 localhost guest",
    "etc/resolv.conf": "",
    "etc/ssh/sshd_config.d/tests.conf": "MaxSessions 200\nUsePAM no",
    "etc/systemd/system/ssh.service.d/tests.conf": """[Service]
Delegate=yes
ExecStartPre=modprobe virtio_net
ExecStartPre=ip address add 10.0.2.15/24 dev eth0
ExecStartPre=ip link set eth0 up
""",
}


def guest_image(*more_packages):
    """Returns a folder with `disk`, `kernel`, `initramfs` and root's `key`, which is cached."""
    needs("mmdebstrap", "mke2fs", "ssh-keygen", root=True)
    recipe = Path(__file__).read_bytes() + " ".join(more_packages).encode()
    folder = DOWNLOADS / "test-guests" / hashlib.sha256(recipe).hexdigest()[:12]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "disk").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _make(folder, [*PACKAGES.split(), *more_packages])
    return folder


def _make(folder, packages):
    root = folder / "root"
    # The kernel is only unpacked, since installing it would build an initramfs with every driver.
    kernel = """cd "$1/tmp" && export APT_CONFIG=$MMDEBSTRAP_APT_CONFIG &&
      apt-get download $(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: //p') &&
      dpkg-deb -x linux-image*.deb kernel"""
    options = ["--variant=essential", f"--include={','.join(packages)}", "--mode=root"]
    options += ["--dpkgopt=force-unsafe-io", f"--customize-hook={kernel}"]
    options += ["--skip=cleanup/tmp"]
    _run("unshare", "-m", "mmdebstrap", *options, "bookworm", root)

    unpacked = root / "tmp/kernel"
    (modules,) = unpacked.glob("lib/modules/*")
    (root / "lib/modules").mkdir(exist_ok=True)
    modules.rename(root / "lib/modules" / modules.name)
    (unpacked / f"boot/vmlinuz-{modules.name}").rename(folder / "kernel")
    _run("find", root / "tmp", "-mindepth", "1", "-delete")
    _run("chroot", root, "depmod", modules.name)
    _write_initramfs(root, modules.name, folder / "initramfs")

    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    for name, text in {
        **FILES,
        "root/.ssh/authorized_keys": (folder / "key.pub").read_text(),
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    _run("chroot", root, "systemctl", "mask", *MASKED.split())
    _run(
        "mke2fs",
        "-q",
        "-t",
        "ext4",
        "-O",
        "^has_journal",
        "-N",
        "1500000",
        "-d",
        root,
        folder / "draft",
        "12G",
    )
    shutil.rmtree(root)
    (folder / "draft").rename(folder / "disk")


def _write_initramfs(root, version, file):
    """It loads the drivers for the disk, in the order that modprobe gives."""
    tree = root / "tmp/initramfs"
    tree.mkdir()
    listed = _run("chroot", root, "modprobe", "-S", version, "-a", "--show-depends", *BOOT_MODULES)
    modules = dict.fromkeys(line.split()[1] for line in listed.splitlines() if "insmod" in line)
    for number, module in enumerate(modules):
        shutil.copy(f"{root}{module}", tree / f"{number:02}.ko")
    shutil.copy(root / "bin/busybox", tree)
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    _run("sh", "-ec", 'cd "$0"; find . | ./busybox cpio -o -H newc >"$1"', tree, file)
    shutil.rmtree(tree)


def _run(*words):
    return output_of(*words, env={**os.environ, "PATH": SYSTEM_PATH})
