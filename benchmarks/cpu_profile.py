"""Says which programs used this machine's CPUs during a start, by sampling /proc."""

import os
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

TICKS = os.sysconf("SC_CLK_TCK")
# The first pattern that matches a process's command line names its group.
GROUPS = {
    "hashing": r"^(openssl|sha256sum)",
    "unpacking": r"^(\S*zstd|tar|tee|cat|dd|cp)\b|conda-unpack",
    "squashfuse": r"^\S*squashfuse",
    "Apptainer": r"^(\S*apptainer|Apptainer|\S*starter)",
    "Ray's GCS and raylets": r"^\S*(gcs_server|raylet) ",
    "Ray's workers": r"default_worker\.py|^ray::(IDLE|where|task)",
    "Ray's dashboard": r"dashboard\.py|^ray::dashboard|^ray-dashboard",
    "Ray's agents and monitors": r"^ray::|agent\.py |monitor\.py|agent-link|client\.server",
    "`ray start`": r"ray-start|bin/ray ",
    "the command": r"^\S*python\S* \S*probe\.py",
    "launcher's agents": r"^\S*python\S* .*agent\.pyz",
    "launcher's client": r"bin/launcher ",
}


def _busy_ticks():
    user, nice, system = Path("/proc/stat").read_text().split()[1:4]
    return int(user) + int(nice) + int(system)


def _processes():
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if command := Path(f"/proc/{pid}/cmdline").read_bytes():
                text = command.replace(b"\0", b" ").decode(errors="replace")
                yield pid, text, int(fields[11]) + int(fields[12])


def profile(run, is_done):
    """Calls `run`, and returns the CPU seconds of each group until `is_done()` is true."""
    seconds = Counter()

    def sample():
        began = _busy_ticks() + time.thread_time() * TICKS
        before = {pid: ticks for pid, _, ticks in _processes()}
        last = {}
        while not is_done():
            time.sleep(0.1)
            last |= {pid: (command, ticks) for pid, command, ticks in _processes()}
        for pid, (command, ticks) in last.items():
            groups = (name for name, pattern in GROUPS.items() if re.search(pattern, command))
            if group := next(groups, None):
                seconds[group] += (ticks - before.get(pid, 0)) / TICKS
                print(group, ticks - before.get(pid, 0), command[:60], command[-60:])
        total = (_busy_ticks() - began) / TICKS - time.thread_time()
        seconds["the rest, and short-lived programs"] = total - sum(seconds.values())
        seconds["all"] = total

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    run()
    sampler.join()
    return seconds
