"""A virtual machine under QEMU's software emulation, in a network namespace with no route out."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from helpers import TESTS, eventually, needs, output_of

SSH = ["/usr/bin/ssh", "-F", "/dev/null"]
# On emulated CPUs, the parts of Ray report less often and wait longer for each other.
PATIENT_RAY = {
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_metrics_report_interval_ms": "600000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_health_check_timeout_ms": "120000",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "600",
    "RAY_worker_register_timeout_seconds": "600",
}


class Guest:
    """`prefix` runs a command in it as root. Nothing that it writes to its disk is kept."""

    def __init__(self, image, folder):
        self.image, self.folder = image, folder
        self.socket = folder / "ssh"
        self.prefix = [str(TESTS / "support/bed/in-guest"), str(self.socket)]

    def run(self, *words, **options):
        return output_of(*self.prefix, *map(str, words), **options)

    def shell(self, script, *words):
        return self.run("bash", "-ec", script, "bash", *words)

    def forward(self, own_socket, guests_socket):
        output_of(
            *SSH, "-S", self.socket, "-O", "forward", f"-L{own_socket}:{guests_socket}", "guest"
        )

    @contextmanager
    def running(self, shared, kernel_options="", network=None):
        """`shared` has the folders of this machine that it can mount, by their tags for 9p.

        `network` is the namespace of a bed that has a tap named `guest`, which becomes its eth1.
        """
        needs("qemu-system-x86_64", "ssh", "ip", root=True)
        self.folder.mkdir(exist_ok=True)
        with ExitStack() as stack:
            argv = ["nsenter", f"--net={network}"] if network else ["unshare", "-n"]
            argv += ["sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
            argv += self._qemu_words(shared, kernel_options)
            if network:
                argv += ["-nic", "tap,model=virtio-net-pci,ifname=guest,script=no,downscript=no"]
            env = {**os.environ, "TMPDIR": str(self.folder)}  # for the disk's changes
            qemu = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=env))
            stack.callback(qemu.kill)
            eventually((self.folder / "console").exists)
            eventually(lambda: self._log_in(qemu), 600)
            yield self

    def _qemu_words(self, shared, kernel_options):
        # With fixed addresses, QEMU translates a program once, and not for each of its runs.
        options = f"console=ttyS0 quiet mitigations=off norandmaps no_timer_check {kernel_options}"
        # A plainer CPU is emulated faster, and NumPy still runs on this one.
        words = ["qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "Nehalem"]
        words += ["-smp", "2", "-m", "10G", "-nodefaults", "-display", "none", "-no-reboot"]
        words += ["-kernel", self.image / "kernel", "-initrd", self.image / "initramfs"]
        words += ["-append", options, "-serial", f"file:{self.folder}/console"]
        words += ["-drive", f"file={self.image}/disk,format=raw,if=virtio,snapshot=on"]
        words += ["-device", "virtio-rng-pci"]
        words += ["-nic", "user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:22-:22"]
        for tag, path in shared.items():
            words += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=passthrough"]
        return words

    def _log_in(self, qemu):
        assert qemu.poll() is None, (self.folder / "console").read_text()
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "BatchMode=yes"]
        options += ["ConnectTimeout=3", f"IdentityFile={self.image}/key"]
        words = [*SSH, "-MfN", "-S", self.socket, *(f"-o{each}" for each in options)]
        argv = ["nsenter", "-t", str(qemu.pid), "-n", *words, "root@127.0.0.1"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return not subprocess.run(argv, **quiet).returncode
