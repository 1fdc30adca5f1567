"""Process 1 of the host for local clusters. It needs no root, and has no route out."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys

BIND, NOEXEC, RECURSIVE = 4096, 8, 16384
SET_FLAGS, UP = 0x8914, 1


def mount(source, target, kind=b"tmpfs", flags=0, options=b"mode=1777"):
    if not os.path.exists(target):
        os.mkdir(target)
    if ctypes.CDLL(None, use_errno=True).mount(source, target, kind, flags, options):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
socket.sethostname("localhost")
mount(b"none", b"/dev/shm")
mount(os.fsencode(sys.argv[1]), b"/tmp", None, BIND, None)
mount(b"none", b"/run")
# Other beds' node folders are in the machine's /var/tmp. Only the run's own folder stays in sight.
run = os.fsencode("/".join(sys.argv[1].split("/")[:4]))
mount(run, b"/run/kept", None, BIND | RECURSIVE, None)
mount(b"none", b"/var/tmp")
mount(b"/run/kept", run, None, BIND | RECURSIVE, None)
mount(b"none", b"/run/small", options=b"mode=1777,size=100m")
mount(b"none", b"/run/noexec", flags=NOEXEC)
if os.path.exists("/dev/fuse"):  # this host stands for those where it cannot be opened
    os.mknod("/run/no-fuse", 0)
    mount(b"/run/no-fuse", b"/dev/fuse", None, BIND, None)
with open("/run/passwd", "w") as users:  # Apptainer wants to know who runs it
    print(f"alice:x:{os.getuid()}:{os.getgid()}::/nonexistent:/bin/bash", file=users)
mount(b"/run/passwd", b"/etc/passwd", None, BIND, None)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # collects orphans
print("ready", flush=True)
sys.stdin.read()
