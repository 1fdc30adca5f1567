"""Fills a job's memory in one way, beside idle tasks, and prints which of the tasks have lived.

It needs no Ray. A task is a process with the raised OOM score that Ray gives its workers.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

way, mark = sys.argv[1], Path(sys.argv[2])  # the mark says that the guard finds the node full
AS_TASK = ["sh", "-c", 'echo 1000 >/proc/self/oom_score_adj; exec "$@"', "sh"]
HUNGRY = """import time
held = []
while True:
    held.append(b"x" * (8 << 20))
    time.sleep(0.02)"""
idle = [subprocess.Popen([*AS_TASK, "sleep", "3600"]) for _ in range(4)]

if way == "task":
    print("hungry:", subprocess.call([*AS_TASK, sys.executable, "-c", HUNGRY]))
elif way == "ramdisk":
    with open("/dev/shm/filler", "wb", buffering=0) as file:
        while not os.listdir(mark.parent).count(mark.name):
            file.write(bytes(4 << 20))
            time.sleep(0.02)
        time.sleep(3)
    os.unlink(file.name)
else:
    # The kernel keeps an entry for each name that was looked up, whether or not the file exists.
    held = b"x" * int(sys.argv[3])
    for number in range(1_000_000):
        os.path.exists(f"/var/tmp/{number:0200}")
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    _, kind, own = next(
        line.split(":") for line in lines if ":memory:" in line or line == lines[-1]
    )
    usage = Path(f"/sys/fs/cgroup/{kind}{own}/memory.{'usage_in_bytes' if kind else 'current'}")
    print("charged:", int(usage.read_text()) > len(held) + (300 << 20))
    print("full:", mark.name in os.listdir(mark.parent))
print("alive:", sum(each.poll() is None for each in idle))
for each in idle:
    each.kill()
