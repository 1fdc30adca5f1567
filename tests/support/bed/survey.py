"""Prints what this user has on this host: processes, node folders and mounts."""

import contextlib
import glob
import json
import os
from pathlib import Path


def is_mine(path):
    with contextlib.suppress(FileNotFoundError):
        return os.lstat(path).st_uid == os.getuid()
    return False


processes = {}
for folder in Path("/proc").glob("[0-9]*"):
    with contextlib.suppress(OSError):
        words = (folder / "cmdline").read_bytes().decode(errors="replace").replace("\0", " ")
        mine = folder.stat().st_uid == os.getuid() and int(folder.name) not in (1, os.getpid())
        # A laptop's login stays open between its commands.
        if mine and words and not words.startswith("sshd"):
            processes[folder.name] = words.strip()
places = ("/dev/shm/*", "/tmp/*", "/run/small/*", "/run/noexec/*", "/var/tmp/launcher-??????")
files = [path for place in (*places, "/run/local/*/*") for path in glob.glob(place)]
files = [path for path in files if "launcher-ssh-" not in path and is_mine(path)]
mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if "launcher-" in line]
print(json.dumps({"processes": processes, "files": files, "mounts": mounts}))
