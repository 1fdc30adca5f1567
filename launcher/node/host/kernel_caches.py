"""Gives each node a folder of its own for compiled kernels, which a later job takes over.

Triton and Inductor crash or mix up their files when several hosts write to one cache on a network
file system. So the data folder has numbered caches, and a node holds a lease on one while it runs.
"""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import itertools
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable

_INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
_FOLDER_NAMES = {
    "CUDA_CACHE_PATH": "cuda",
    "CUPY_CACHE_DIR": "cupy",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    _INDUCTOR: "inductor",
    "TRITON_CACHE_DIR": "triton",
    "VLLM_CACHE_ROOT": "vllm",
}
_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FEATURES = re.compile(r"^(?:flags|Features)\s*:(.*)", re.MULTILINE)  # on x86 and on Arm
_RENEW_SECONDS = 60
# A killed node gives nothing back. This is long enough for clocks that disagree.
_EXPIRY_SECONDS = 10 * 60


def may_compile(gpus: int) -> bool:
    """Returns whether this node is likely to compile kernels. Inductor does so on CPUs too."""
    return bool(gpus or importlib.util.find_spec("torch"))


def caches_in(data_dir: str) -> Path:
    """Returns the folder of the caches that suit this node's CPU.

    Inductor's keys leave out the instruction set. What it made for AVX-512 gives wrong numbers on
    AVX2, with no error.
    """
    found = _CPU_FEATURES.search(_CPU_INFO.read_text())
    features = " ".join(sorted(found[1].split())) if found else ""
    kind = hashlib.sha256(features.encode()).hexdigest()[:8]
    return Path(data_dir, "kernels", f"{os.uname().machine}-{kind}")


def variables_for(folder: Path) -> dict[str, str]:
    """Returns the variables that put every library's cache in `folder`."""
    return {variable: str(folder / name) for variable, name in _FOLDER_NAMES.items()}


class CacheLease:
    """One node's hold on one of the numbered caches.

    It is a file, since many sites' locks do not reach from host to host. Each new holder creates
    the next of `leases/0`, `leases/1` and so on, which only one of them can do.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self.folder = file.parent.parent
        self._is_released = threading.Event()
        self._lock = threading.Lock()
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    @classmethod
    def take(cls, caches: Path, first: int, step: int) -> CacheLease:
        """Takes the first free cache of `first`, `first + step` and so on. May raise OSError."""
        attempts = (_try_to_lease(caches / str(number)) for number in itertools.count(first, step))
        return cls(next(filter(None, attempts)))

    def variables(self, local_folder: Path, notice: Callable[[str], None]) -> dict[str, str]:
        """Returns the variables for this cache. `local_folder` takes what cannot be kept in it."""
        variables = variables_for(self.folder)
        try:
            with self._file.open("rb+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            notice(f"torch.compile's cache is not kept: it needs flock, which {self.folder} lacks")
            variables[_INDUCTOR] = variables_for(local_folder)[_INDUCTOR]
        return variables

    def release(self) -> None:
        with self._lock, suppress(OSError):
            self._is_released.set()
            os.utime(self._file, (0, 0))

    def _keep_renewing(self) -> None:
        while not self._is_released.wait(_RENEW_SECONDS):
            with self._lock, suppress(OSError):
                if not self._is_released.is_set():
                    os.utime(self._file)


def _try_to_lease(cache: Path) -> Path | None:
    """Returns the file of a new lease on `cache`, or None if another node has it."""
    leases = cache / "leases"
    leases.mkdir(parents=True, exist_ok=True)
    last = _latest(leases)
    own = leases / str(last + 1)
    try:
        if last >= 0 and not _has_expired(leases / str(last)):
            return None
        own.touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return None
    if _latest(leases) != last + 1:  # this node was so slow that the number had been used
        own.unlink(missing_ok=True)
        return None
    (leases / str(last)).unlink(missing_ok=True)
    return own


def _latest(leases: Path) -> int:
    return max((int(name) for name in os.listdir(leases) if name.isdecimal()), default=-1)


def _has_expired(lease: Path) -> bool:
    with lease.open() as file:  # opening it makes NFS refresh its attributes
        return os.fstat(file.fileno()).st_mtime < time.time() - _EXPIRY_SECONDS
