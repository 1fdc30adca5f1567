"""Counts the inodes that ended runs of a 2,000-file project take after `gc`. It needs root."""

import argparse

from bed import helpers, print_table, slurm_bed
from laptop import Laptop

FILES = 2000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--nodes", type=int, default=2)
    given = parser.parse_args()
    with slurm_bed() as bed:
        laptop = Laptop(bed)
        project = laptop.home / "many"
        for number in range(FILES):
            (project / f"{number // 50}").mkdir(parents=True, exist_ok=True)
            (project / f"{number // 50}/{number}.py").write_text(f"NUMBER = {number}")
        helpers.give_to_user(project)

        def inodes():
            root = bed.outside("/scratch/alice/launcher")
            return int(helpers.output_of("du", "--inodes", "-s", root).split()[0])

        rows = []
        for run in range(1, given.runs + 1):
            (project / "0/0.py").write_text(f"print('run {run}')")
            laptop.up("many", "--workdir", project, "--", "python", "0/0.py", nodes=given.nodes)
            if run in (1, given.runs):
                before = inodes()
                laptop.launcher("gc", "--site", bed.site, "--ssh", "site")
                rows.append((run, before, inodes()))
        assert laptop.launcher("rerun", "many/2").stdout == "run 2\n"
    print_table(("ended runs", "inodes before `gc`", "after"), rows)


if __name__ == "__main__":
    main()
