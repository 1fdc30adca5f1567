"""Starts processes as a container runtime would under OpenShift's restricted-v2."""

import asyncio
import ctypes
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from kube.layout import POD_USER_ID

LIBC = ctypes.CDLL(None, use_errno=True)
NEW_MOUNTS, NEW_UTS, NEW_IPC, NEW_PIDS = 0x20000, 0x4000000, 0x8000000, 0x20000000
READ_ONLY, REMOUNT, BIND = 1, 32, 4096
DROP_FROM_BOUNDING_SET, NO_NEW_PRIVILEGES = 24, 38
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


def checked(result, what):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(what))


def mount(source, target, kind="", flags=0, options=""):
    words = map(os.fsencode, (source, target, kind))
    checked(LIBC.mount(*words, ctypes.c_ulong(flags), options.encode()), target)


def unmount(target):
    checked(LIBC.umount2(os.fsencode(target), 2), target)


def join(namespace):
    with open(namespace) as file:
        checked(LIBC.setns(file.fileno(), 0), namespace)


@contextmanager
def returning_to_own(kind):
    with open(f"/proc/self/ns/{kind}") as own:
        try:
            yield
        finally:
            checked(LIBC.setns(own.fileno(), 0), kind)


async def connect_inside(network, port):
    with returning_to_own("net"):
        join(network)
        connection = socket.socket()
    try:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", port))
    except OSError:
        connection.close()
        raise
    return await asyncio.open_connection(sock=connection)


def build_root(scratch, image, mounts, workdir):
    """The overlay only takes the mount points that the image lacks."""
    mount("none", scratch, "tmpfs")
    root, upper, work = (scratch / name for name in ("root", "upper", "work"))
    for folder in (root, upper, work):
        folder.mkdir()
    mount("none", root, "overlay", 0, f"lowerdir={image},upperdir={upper},workdir={work}")
    for name, kind, flags in (("proc", "proc", 0), ("sys", "sysfs", 1), ("dev", "tmpfs", 0)):
        (root / name).mkdir(exist_ok=True)
        mount("none", root / name, kind, flags, "mode=755" if kind == "tmpfs" else "")
    for name, link in {"fd": "", "stdin": "0", "stdout": "1", "stderr": "2"}.items():
        (root / "dev" / name).symlink_to(f"/proc/self/fd/{link}")
    (root / "dev/pts").mkdir()
    mount("none", root / "dev/pts", "devpts", 0, "newinstance,ptmxmode=0666")
    (root / "dev/ptmx").symlink_to("pts/ptmx")
    mounts = {f"/dev/{name}": (Path("/dev", name), False) for name in DEVICES} | mounts
    targets = []
    for path, (source, read_only) in sorted(mounts.items()):
        target = root
        for part in Path(path.lstrip("/")).parts:  # an absolute link must not lead out of the root
            target /= part
            if target.is_symlink() and target.readlink().is_absolute():
                target = root / target.readlink().relative_to("/")
        (target if source.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
        if not target.exists():
            target.touch()
        mount(source, target, flags=BIND)
        targets += [target] * read_only
    (root / workdir.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for target in (*targets, root):
        mount("none", target, flags=REMOUNT | BIND | READ_ONLY)
    return root


class Process:
    """`enter` runs in the child, and returns the folder that becomes its root."""

    def __init__(self, argv, env, workdir, enter, pids=None):
        def confine():
            try:
                os.chroot(enter())
                os.chdir(workdir)
            except OSError as error:  # Popen passes on no detail
                os.write(2, f"{error}\n".encode())
                os._exit(128)
            for stream in range(3):  # so that /dev/stdout can be opened
                os.fchown(stream, POD_USER_ID, 0)
            for capability in range(64):
                LIBC.prctl(DROP_FROM_BOUNDING_SET, capability, 0, 0, 0)
            LIBC.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0)
            os.setgroups([POD_USER_ID])
            os.setgid(0)
            os.setuid(POD_USER_ID)

        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with returning_to_own("pid"):
            join(pids) if pids else checked(LIBC.unshare(NEW_PIDS), "unshare")
            self.child = subprocess.Popen(
                argv, env=env, preexec_fn=confine, start_new_session=True, **pipes
            )
        self.env, self.workdir = env, workdir
        loop, handle = asyncio.get_running_loop(), os.pidfd_open(self.child.pid)
        self.code = loop.create_future()

        def reap():
            loop.remove_reader(handle)
            os.close(handle)
            code = self.child.wait()
            self.code.set_result(code if code >= 0 else 128 - code)

        loop.add_reader(handle, reap)

    @classmethod
    def container(cls, argv, env, workdir, *, network, hostname, scratch, image, mounts):
        def enter():
            join(network)
            checked(LIBC.unshare(NEW_MOUNTS | NEW_UTS | NEW_IPC), "unshare")
            socket.sethostname(hostname)
            return build_root(scratch, image, mounts, workdir)

        process = cls(argv, env, workdir, enter)
        process.child.stdin.close()
        return process

    def beside(self, argv):
        """Another process in the same container."""
        about = f"/proc/{self.child.pid}"

        def enter():
            for kind in ("net", "uts", "ipc", "mnt"):
                join(f"{about}/ns/{kind}")
            return f"{about}/root"

        return Process(argv, self.env, self.workdir, enter, f"{about}/ns/pid")

    async def output(self, name):
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), getattr(self.child, name)
        )
        try:
            while chunk := await reader.read(1 << 16):
                yield chunk
        finally:
            transport.close()
