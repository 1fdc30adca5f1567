"""Times launcher and its alternatives in turn on three-node Slurm. It needs root.

Every way gets the same files, a token, and three CPUs a node, and is timed from the call that
submits it. A first round, which is not counted, fills the page cache.
"""

import argparse
import gzip
import json
import shutil
import subprocess
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import cpu_profile
import zstandard
from bed import agent_peak, helpers, print_table, slurm_bed, spread

SIF, TARBALL, BARE, GZIP = (
    "launcher, SIF",
    "launcher, tarball",
    "bare ray start",
    "conda pack .tar.gz",
)
FIRST_USE = "launcher, new SIF"
LEAN = "bare, --no-monitor"
QUICK = [SIF, TARBALL, FIRST_USE, BARE, LEAN]
BASELINES = {
    BARE: "bare",
    LEAN: "lean",
    "ray symmetric-run": "symmetric-run",
    "DelftBlue guide": "guide",
    GZIP: "tar.gz",
}
HEADER = ["-N3", "-n3", "-c3", "--mem-per-cpu=2G", "--parsable"]


class Race:
    def __init__(self, bed):
        self.bed, self.runs, self.runtimes = bed, 0, {}
        shutil.copytree(Path(__file__).parent / "jobs", bed.work / "bench")
        self.installed = helpers.unpack(bed.artifact, bed.folder / "environment")
        self.gzipped = bed.folder / "environment.tar.gz"
        with zstandard.open(bed.artifact) as tar, gzip.open(self.gzipped, "wb", 4) as packed:
            shutil.copyfileobj(tar, packed, 1 << 20)  # at conda-pack's own level
        self._keep_in_pieces()
        tools = helpers.from_conda_forge(bed.folder / "tools", "apptainer")
        self.env = {"PATH": f"{bed.installed}/venv/bin:{helpers.SYSTEM_PATH}:{tools}/bin"}

    def run(self, way):
        self.runs += 1
        folder = self.bed.work / f"run-{self.runs}"
        folder.mkdir()
        helpers.give_to_user(folder)
        times = (self._baseline if way in BASELINES else self._launcher)(way, folder)
        for node in self.bed.node_names(3):
            self.bed.run("rm", "-rf", "/tmp/ray", "/tmp/guard", host=node)
        helpers.eventually(lambda: not any(f["processes"] for f in self.bed.leftovers().values()))
        return times

    def _start(self, folder, *words):
        stamped = ["bash", "-c", ': >"$0/called"; exec "$@"', folder, *words]
        return self.bed.background(*stamped, env=self.env)

    def _launcher(self, way, folder):
        words = ["--cpus", 3, "--memory", "6G", "--format", "pack" if way == TARBALL else "sif"]
        words += ["--", "python", "bench/probe.py", folder]
        if way == FIRST_USE:
            self._take_sif_from_site()
        before = self._jobs_ended()
        client = self._start(folder, "launcher", *self.bed.up_words(folder.name, *words, nodes=3))
        released = self._await_release(before)
        assert not (done := client.finish()).returncode, done.stderr
        cluster = self.bed.outside(self.bed.status(folder.name)["folder"])
        self.runtimes[way], attempt = cluster / "runtime", cluster / "attempts/1"
        marks = [folder / "called", cluster / "allocations/1.submit/code", attempt / "started"]
        marks += [attempt / "head.json", attempt / "ready.json", folder / "tasks"]
        moments = [mark.stat().st_mtime for mark in marks]
        names = ["client", "Slurm", "staging", "Ray", "first tasks"]
        phases = {name: moments[n + 1] - moments[n] for n, name in enumerate(names)}
        stop = released - (folder / "ended").stat().st_mtime
        return {"start": moments[-1] - moments[0], "stop": stop, **phases}

    def _keep_in_pieces(self):
        """Leaves the SIF in the login node's cache as `up` would have built it."""
        sif = self.bed.artifact.with_name("ray-cpu.sif")
        self.sif = sif.rename(self.bed.work / sif.name)
        self.sif_manifest = json.loads(sif.with_name("ray-cpu.sif.json").read_text())
        store = sif.parents[2] / "pieces"
        store.mkdir()
        for piece in self.sif_manifest["pieces"]:
            shutil.copy(helpers.DOWNLOADS / "pieces" / piece["sha256"], store)
        helpers.give_to_user(store)

    def _take_sif_from_site(self):
        root = self.bed.outside("/scratch/alice/launcher")
        (root / f"artifacts/{self.sif_manifest['sha256']}.json").unlink()
        for name in {piece["sha256"] for piece in self.sif_manifest["pieces"]}:
            (root / "pieces" / name).unlink()

    def _baseline(self, way, folder):
        source, before = self.gzipped if way == GZIP else self.installed, self._jobs_ended()
        words = [f"--output={folder}/log", "bench/baseline.sh", BASELINES[way], source, folder]
        job, times = self._start(folder, "sbatch", *HEADER, *words).finish().stdout.strip(), {}
        if way in (BARE, LEAN, GZIP):
            times["stop"] = self._await_release(before) - (folder / "ended").stat().st_mtime
        else:  # these would end with `ray stop`
            helpers.eventually((folder / "tasks").exists)
            self.bed.run("scancel", "--full", "--signal=KILL", job)
            self._await_release(before)
            for node in self.bed.node_names(3):  # the bed's Slurm loses sight of daemons
                pids = self.bed.survey(node)["processes"]
                self.bed.run("bash", "-c", 'kill -KILL "$@"', "-", *pids, host=node, code=None)
        return {
            "start": (folder / "tasks").stat().st_mtime - (folder / "called").stat().st_mtime,
            **times,
        }

    def _jobs_ended(self):
        log = self.bed.folder / "state/log/jobs.txt"
        return len(log.read_text().splitlines()) if log.exists() else 0

    def _await_release(self, before):
        deadline = time.monotonic() + 300
        while self._jobs_ended() == before:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return time.time()

    def stage(self, way, artifact, runtime, cores):
        words = [
            "taskset",
            "-c",
            f"0-{cores - 1}",
            "bash",
            "bench/staging.sh",
            way,
            artifact,
            runtime,
        ]
        return int(self.bed.run(*words, host="n1").stdout) / 1e9

    def agent_memory(self):
        self.bed.up("memory", nodes=3)
        found = [agent_peak(self.bed, node) for node in self.bed.node_names(3)]
        self.bed.launcher("down", "memory")
        return found


def report_starts(race, ways, rounds):
    seen = defaultdict(lambda: defaultdict(list))
    for number in range(rounds + 1):
        for way in ways if number else [way for way in ways if way in QUICK]:
            for name, seconds in race.run(way).items():
                seen[way][name] += [seconds] * bool(number)
    bare = median(seen[BARE]["start"])
    rows = [
        (
            way,
            spread(t["start"]),
            f"{median(t['start']) / bare:.2f}",
            (t["stop"] and spread(t["stop"])) or "-",
        )
        for way, t in ((way, seen[way]) for way in ways)
    ]
    print_table(("way", "to a task on every node, s", "of bare", "end to release, s"), rows)
    ours = [way for way in ways if way not in BASELINES]
    phases = [name for name in seen[ours[0]] if name not in ("start", "stop")]
    print_table(("phase, s", *ours), [(p, *(spread(seen[w][p]) for w in ours)) for p in phases])
    first_use = median(seen[FIRST_USE]["start"]) / median(seen[LEAN]["start"])
    print(f"First use at a site takes {first_use:.2f} of the bare start with --no-monitor.\n")
    if TARBALL in ways and GZIP in ways:
        ratio = median(seen[TARBALL]["start"]) / median(seen[GZIP]["start"])
        print(f"The tarball takes {ratio:.2f} of the .tar.gz way.\n")
    return {way: seen[way]["start"] for way in ways}


def report_profile(race):
    ways = [SIF, TARBALL, BARE]
    found = {}
    for way in [*ways, *ways]:  # the first turn fills the page cache
        tasks = race.bed.work / f"run-{race.runs + 1}/tasks"
        found[way] = cpu_profile.profile(partial(race.run, way), tasks.exists)
    groups = [*cpu_profile.GROUPS, *list(found[SIF])[-2:]]
    rows = [(group, *(f"{found[way][group]:.1f}" for way in ways)) for group in groups]
    print_table(("CPU seconds of three nodes", *ways), rows)


def report_staging(race, rounds):
    sif, runtimes = race.sif, race.runtimes
    ways = {
        GZIP: ("tar.gz", race.gzipped, runtimes[TARBALL]),
        TARBALL: ("ours", "", runtimes[TARBALL]),
        SIF: ("ours", "", runtimes[SIF]),
        "hashing the tarball, alone": ("hash", race.bed.artifact, runtimes[TARBALL]),
        "hashing the SIF, alone": ("hash", sif, runtimes[SIF]),
    }
    counts, seen = sorted({1, helpers.os.cpu_count()}), defaultdict(list)
    for _ in range(rounds):
        for cores in counts:
            for way, words in ways.items():
                seen[way, cores].append(race.stage(*words, cores))

    def cell(way, cores):
        faster = median(seen[GZIP, cores]) / median(seen[way, cores])
        return spread(seen[way, cores]) + f", {faster:.1f} times faster" * (way in runtimes)

    header = ("staging one node, s", *(f"on {cores} core(s)" for cores in counts))
    print_table(header, [(way, *(cell(way, cores) for cores in counts)) for way in ways])


def report_help(installed):
    commands = {
        "launcher --help": [installed / "venv/bin/launcher", "--help"],
        "import click": [installed / "venv/bin/python", "-c", "import click"],
    }
    seen = defaultdict(list)
    for _ in range(30):
        for name, argv in commands.items():
            began = time.perf_counter()
            subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
            seen[name].append(1000 * (time.perf_counter() - began))
    ours, click = seen.values()
    ratio = median(ours) / median(click)
    print(f"launcher --help: {spread(ours, 0)} ms, {ratio:.2f} times `import click`\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--quick", action="store_true", help="only ours and the bare starts")
    parser.add_argument("--chart", type=Path, help="write the starts to this SVG file")
    parser.add_argument("--profile", action="store_true", help="only say what uses the CPUs")
    given = parser.parse_args()
    with slurm_bed() as bed:
        race = Race(bed)
        if given.profile:
            report_profile(race)
            return
        starts = report_starts(
            race, QUICK if given.quick else [SIF, TARBALL, FIRST_USE, *BASELINES], given.rounds
        )
        report_staging(race, given.rounds)
        report_help(bed.installed)
        print(
            "The agent's peak memory, MB: " + ", ".join(f"{mb:.1f}" for mb in race.agent_memory())
        )
    if given.chart:
        from chart import bars

        given.chart.write_text(bars("Seconds to a task on each of three nodes", starts))


if __name__ == "__main__":
    main()
