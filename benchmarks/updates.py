"""Times a change's way from the tests' laptop to a task's result on two nodes. It needs root."""

import argparse
import shutil
import time
from collections import defaultdict
from statistics import median

from bed import helpers, print_table, slurm_bed, spread
from laptop import Laptop
from mirror import offline_variables, prepare_offline_builds
from update_suite import Demo

FILES = 2000
TASK = """
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init(logging_level="ERROR")
task = ray.remote(lambda: __import__("helper").TEXT)
places = [On(node["NodeID"], soft=False) for node in ray.nodes()]
results = ray.get([task.options(scheduling_strategy=place).remote() for place in places])
print("result:", *set(results), flush=True)
"""
# It gives the seconds until the result, as a shell on the head would see them.
ON_HEAD = """
import os, subprocess, time
plain = {k: v for k, v in os.environ.items() if not k.endswith(("FROZEN_CODE", "ENV_HOOK"))}
began = time.perf_counter()
with subprocess.Popen(["python", "task.py"], stdout=subprocess.PIPE, env=plain) as task:
    task.stdout.readline()
    print(time.perf_counter() - began)
"""
CHANGES = (("a package added", "tiny{}"), ("a version changed", "tiny"))
RATIOS = (
    ("`exec`, nothing changed", "typed on the head"),
    ("`exec` after an edit", "`exec`, nothing changed"),
    ("`submit` after an edit", "`exec`, nothing changed"),
    ("`exec` with a package added", "`down` and `up` with a package added"),
    ("`exec` with a version changed", "`down` and `up` with a version changed"),
)


class Rounds:
    def __init__(self, laptop, variables, format, env):
        self.demo = Demo(laptop, format, variables, real=True, env=env)
        self.format = format
        self.seconds = defaultdict(list)
        self.changes = 0
        modules = {f"src/{n // 50}/module_{n}.py": f"# {n}\n" * 300 for n in range(FILES)}
        self.demo.write({"task.py": TASK, **modules})
        helpers.output_of("git", "init", "-q", self.demo.folder)
        helpers.output_of("git", "-c", "safe.directory=*", "-C", self.demo.folder, "add", "src")
        helpers.give_to_user(self.demo.folder)
        self.up()
        self.time("warm", "exec")

    def up(self):
        self.demo.up("--format", self.format)

    def time(self, label, verb, began=None):
        running = self.demo.start(verb, self.demo.name, "--", "python", "task.py")
        line = next((line for line in running.process.stdout if line.startswith("result:")), "")
        # The note is written just before the call, once the bed has entered the laptop.
        self.seconds[label].append(time.time() - (began or running.note.stat().st_mtime))
        done = running.finish()
        assert line == f"result: {self.demo.text}\n", done.stderr
        time.sleep(1)  # Ray's workers are still ending

    def change(self, kind):
        self.changes += 1
        if kind == "edit":
            self.demo.edit(f"edit {self.changes}")
        else:
            self.demo.set_package(kind.format(self.changes), f"1.{self.changes}")

    def edits(self):
        typed = self.demo.exec("python", "-c", ON_HEAD).stdout
        self.seconds["typed on the head"].append(float(typed))
        time.sleep(1)
        self.time("`exec`, nothing changed", "exec")
        for verb in ("exec", "submit"):
            self.change("edit")
            self.time(f"`{verb}` after an edit", verb)

    def packages(self, changes):
        for what, package in changes:
            self.change(package)
            self.time(f"`exec` with {what}", "exec")
        for what, package in changes:
            self.change(package)
            began = time.time()
            self.demo.launcher("down", self.demo.name)
            self.up()
            self.time(f"`down` and `up` with {what}", "exec", began)

    def report(self):
        rows = [
            (way, spread(self.seconds[way]), other, spread(self.seconds[other]), f"{ratio:.2f}")
            for way, other in RATIOS
            if self.seconds[way]
            for ratio in [median(self.seconds[way]) / median(self.seconds[other])]
        ]
        print_table((self.format, "seconds", "against", "seconds", "ratio"), rows)
        self.demo.launcher("down", self.demo.name)
        shutil.rmtree(self.demo.folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ray-cpu", help="the shipped environment to begin with")
    parser.add_argument("--format", action="append", choices=["pack", "sif"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--package-rounds", type=int, default=7)
    parser.add_argument("--only-added", action="store_true", help="change no version")
    given = parser.parse_args()
    with slurm_bed() as bed:
        built = helpers.build_ray_cpu(["pack", "sif"])
        folder = bed.folder.parent / "offline"
        prepare_offline_builds(folder, given.env, built, helpers.DOWNLOADS)
        tools = helpers.from_conda_forge(folder / "tools", "apptainer")
        (bed.folder / "state/profile.d/tools.sh").write_text(f"PATH=$PATH:{tools}/bin")
        laptop = Laptop(bed)
        for format in given.format or ["pack", "sif"]:
            rounds = Rounds(laptop, offline_variables(folder), format, given.env)
            for _ in range(given.rounds):
                rounds.edits()
            for _ in range(given.package_rounds):
                rounds.packages(CHANGES[:1] if given.only_added else CHANGES)
            rounds.report()


if __name__ == "__main__":
    main()
