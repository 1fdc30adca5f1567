"""Times `up` on a login node with and without saving the code, on Slurm. It needs root.

The project is a git repository of 5,000 files: three in five are Python, and one is YAML.
"""

import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from bed import helpers, print_table, slurm_bed, spread

FILES = 5000
ROUNDS = 11
SUFFIXES = (".py", ".py", ".py", ".yaml", ".md")
WAYS = {"the default": [], "--no-snapshot": ["--no-snapshot"]}


def write_project(bed):
    folder = bed.work / "project"
    text = Path(__file__).read_text() * 2
    for number in range(FILES):
        file = folder / f"package{number // 25}/file{number}{SUFFIXES[number % len(SUFFIXES)]}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"# {number}\n{text}")
    helpers.give_to_user(folder)
    bed.run("sh", "-c", "cd project && git init -q && git add .")
    return folder


def main():
    seconds = defaultdict(list)
    with slurm_bed() as bed:
        folder = write_project(bed)
        for number in range(ROUNDS + 1):
            for way, words in WAYS.items():
                began = time.monotonic()
                bed.up("timed", *words, "--workdir", folder, "--detach", "--", "python", "-V")
                submitted = time.monotonic() - began
                bed.launcher("wait", "timed")
                if number:  # the first round warms up
                    seconds[way, "submitted"].append(submitted)
                    seconds[way, "ended"].append(time.monotonic() - began)

    def cell(way, moment):
        ratio = median(seconds[way, moment]) / median(seconds["--no-snapshot", moment])
        return f"{spread(seconds[way, moment])}, {ratio:.2f}"

    rows = [(way, cell(way, "submitted"), cell(way, "ended")) for way in WAYS]
    print_table(("up", "until it is submitted: s, and ratio", "until it has ended"), rows)


if __name__ == "__main__":
    main()
