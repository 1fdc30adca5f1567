"""Times --input from a laptop against `tar | ssh` and rsync, and --local-input against `cp -r`.

It needs root, rsync, and 20 GB of disk.
"""

import argparse
import json
import os
import random
import re
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median

from bed import helpers, print_table, slurm_bed, spread
from laptop import Laptop

ROOT = "/scratch/alice/launcher"
COPY = "/scratch/alice/copy"  # where the other programs send the files
# The `up` of the command line, which then says how large its process has been.
UP = """
import sys
from launcher.cli import main
try:
    main()
finally:
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line), file=sys.stderr)
"""


def write_small_files(folder, count, mean_size):
    chance = random.Random(0)
    for number in range(count):
        path = folder / f"{number // 1000:04}/{number:07}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(chance.randbytes(chance.randrange(2 * mean_size)))


def write_large_file(folder, size):
    folder.mkdir()
    with (folder / "large.bin").open("wb") as file:
        for _ in range(size >> 24):
            file.write(os.urandom(1 << 24))


class Trial:
    """Its jobs are held in the queue, so that only the client's work is timed."""

    def __init__(self, bed):
        self.bed, self.laptop = bed, Laptop(bed)
        self.data = self.laptop.home / "data"
        self.peak = 0
        self.up()  # which logs in
        # The other programs get a connection that is open already, as launcher has.
        self.ssh = "ssh -T -o ControlMaster=auto -o ControlPath=/tmp/peer -o ControlPersist=1h"
        self.shell(f"{self.ssh} -fN jump >/dev/null 2>&1")

    def fill(self, write, *arguments):
        shutil.rmtree(self.data, ignore_errors=True)
        write(self.data, *arguments)
        helpers.give_to_user(self.data)
        time.sleep(2)  # a newer file is read again, since it could change and keep its time

    def timed(self, *words, host=None):
        os.sync()
        began = time.perf_counter()
        done = (self.bed if host else self.laptop).run(*words, host=host)
        return time.perf_counter() - began, done

    def shell(self, script):
        return self.timed("bash", "-c", script)[0]

    def up(self, *words):
        place = ["--site", self.bed.site, "--ssh", "jump", "--artifact", self.bed.stub]
        with self.bed.holding_jobs():
            seconds, done = self.timed("python", "-c", UP, "up", *place, "--detach", *words)
            self.laptop.launcher("down", done.stdout.strip())
        self.peak = max(self.peak, int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) >> 10)
        return seconds

    def added_to_up(self):
        return self.up("--input", self.data) - self.up()

    def forget(self):
        """Small files are only moved away, since ext4 is slow to create files after a deletion."""
        aside = tempfile.mkdtemp(dir=self.bed.folder)
        for path in map(self.bed.outside, [f"{ROOT}/inputs", f"{ROOT}/pieces", COPY]):
            if path.exists():
                helpers.output_of("find", path, "-size", "+1M", "-type", "f", "-delete")
                shutil.move(path, aside)
        shutil.rmtree(self.laptop.home / "xdg/cache/launcher/digests", ignore_errors=True)

    @contextmanager
    def limited_to(self, megabits):
        """Slows the laptop's link. Otherwise the two ends are limited by the cores they share."""
        device = self.laptop.run("ip", "-o", "route").stdout.split()[2]
        rule = ["dev", device, "root"]
        limit = ["tbf", "rate", f"{megabits}mbit", "burst", "1mb", "latency", "50ms"]
        self.bed.as_root("laptop", "tc", "qdisc", "add", *rule, *limit)
        yield
        self.bed.as_root("laptop", "tc", "qdisc", "del", *rule)

    def bytes_sent(self):
        lines = self.laptop.run("cat", "/proc/net/dev").stdout.splitlines()[2:]
        return sum(int(line.split(":")[1].split()[8]) for line in lines)

    def compare(self, rounds):
        seconds = defaultdict(list)
        untar = f"mkdir {COPY} && tar -xC {COPY}"
        rsync = f"rsync -a -e '{self.ssh}' {self.data}/ jump:{COPY}"
        for _ in range(rounds):
            self.forget()
            seconds["tar"].append(self.shell(f"tar -cC {self.data} . | {self.ssh} jump '{untar}'"))
            self.shell(rsync)
            seconds["rsync"].append(self.shell(rsync))
            self.forget()
            seconds["first"].append(self.added_to_up())
            seconds["unchanged"].append(self.added_to_up())
        return seconds

    def share_sent_after_edits(self):
        files = sorted(self.data.rglob("*.bin"))
        for file in random.Random(0).sample(files, max(1, len(files) // 100)):
            with file.open("r+b") as opened:
                opened.write(os.urandom(min(file.stat().st_size, 8192)))
        before = self.bytes_sent()
        self.up("--input", self.data)
        return (self.bytes_sent() - before) / sum(file.stat().st_size for file in files)

    def staging(self, rounds):
        """Gives the seconds of a node's copy, and of `cp -r`, both from the stand-in for NFS."""
        site = self.laptop.profile('scratch = ["/scratch/nfs/bench"]')
        words = ["--artifact", self.bed.stub, "--local-input", self.data, "--", "true"]
        ours = []
        for _ in range(rounds):
            os.sync()
            self.laptop.up("stage", *words, site=site)
            status = json.loads(self.laptop.launcher("status", "stage", "--json").stdout)
            log = self.laptop.launcher("logs", "stage", "--node", status["nodes"][0]["name"]).stdout
            ours.append(float(re.search(r"copied the input data in (\S+) s", log)[1]))
        shared = f"/scratch/nfs/bench/inputs/{status['record']['inputs'][0]['sha256']}/files"
        return ours, [self.timed("cp", "-r", shared, "/tmp/copy", host="n1")[0]]  # it takes minutes


def row(what, ours, peer, theirs):
    return what, spread(ours), peer, spread(theirs), f"{median(ours) / median(theirs):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--gigabytes", type=int, default=4)
    parser.add_argument("--megabits", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["small", "large", "memory"], action="append")
    parser.add_argument("--no-staging", action="store_true")
    given = parser.parse_args()
    cases = {
        "small": (f"{given.files:,} files", write_small_files, given.files, 4096),
        "large": (f"a file of {given.gigabytes} GB", write_large_file, given.gigabytes << 30),
        "memory": (f"{10 * given.files:,} files", write_small_files, 10 * given.files, 256),
    }
    times, amounts = [], []
    with slurm_bed() as bed:
        trial = Trial(bed)
        for case in given.only or cases:
            title, *recipe = cases[case]
            trial.forget()
            trial.fill(*recipe)
            trial.peak = 0
            if case == "memory":
                trial.added_to_up()
            else:
                seen = trial.compare(given.rounds)
                times.append(row(f"{title}, first", seen["first"], "`tar \\| ssh`", seen["tar"]))
                times.append(row(f"{title}, again", seen["unchanged"], "`rsync -a`", seen["rsync"]))
            if case == "small":
                with trial.limited_to(given.megabits):
                    seen = trial.compare(given.rounds)
                what = f"{title}, first, at {given.megabits} Mbit/s"
                times.append(row(what, seen["first"], "`tar \\| ssh`", seen["tar"]))
            share = trial.share_sent_after_edits()
            amounts.append((title, f"{share:.1%}", trial.peak))
            if case == "small" and not given.no_staging:
                ours, plain = trial.staging(given.rounds)
                times.append(row(f"{title}, to a node", ours, "`cp -r`", plain))
    print_table(("input", "launcher, s", "against", "s", "ratio"), times)
    print_table(("input", "bytes sent after the edits", "peak memory, MB"), amounts)


if __name__ == "__main__":
    main()
