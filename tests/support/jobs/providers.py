"""Has libibverbs load its providers as it would for NCCL, and lists those that it did."""

import ctypes
import json
import os
import re
import sys
import tempfile
from pathlib import Path

BIND_TREE = 4096 | 16384

# It loads them only once it has found a device. This one is a stand-in that none of them claims.
sysfs = Path(tempfile.mkdtemp())
for name, text in {
    "infiniband_verbs/abi_version": "6",
    "infiniband_verbs/uverbs0/abi_version": "1",
    "infiniband_verbs/uverbs0/dev": "1:3",
    "infiniband_verbs/uverbs0/ibdev": "standin0",
    "infiniband/standin0/node_type": "1: CA",
}.items():
    (sysfs / "class" / name).parent.mkdir(parents=True, exist_ok=True)
    (sysfs / "class" / name).write_text(f"{text}\n")
(sysfs / "shm").mkdir()
(sysfs / "infiniband").mkdir()
(sysfs / "infiniband/uverbs0").touch()
os.environ["SYSFS_PATH"] = str(sysfs)
os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)  # so that only this process sees the device's file
for source, target in (("/dev/shm", sysfs / "shm"), (sysfs, "/dev")):
    if ctypes.CDLL(None).mount(os.fsencode(source), os.fsencode(target), None, BIND_TREE, None):
        sys.exit(f"cannot mount {target}")
ctypes.CDLL("libmlx5.so")
ctypes.CDLL("libibverbs.so").ibv_get_device_list(None)

mapped = set(re.findall(r"/\S+", Path("/proc/self/maps").read_text()))
listed = sorted(file.stem for file in Path(sys.prefix, "etc/libibverbs.d").glob("*.driver"))
providers = Path(sys.prefix, "lib/libibverbs")
files = {name: next(providers.glob(f"lib{name}-rdmav*.so")).resolve() for name in listed}
loaded = [name for name, file in files.items() if str(file) in mapped]
print(json.dumps({"listed": listed, "loaded": loaded}))
