"""Times `ls --site` from a laptop, with few and with many ended runs at the site. It needs root."""

import argparse
import json
import shutil
import time
from collections import defaultdict
from datetime import datetime, timedelta
from statistics import median

from bed import helpers, print_table, slurm_bed, spread
from laptop import Laptop

FEW = 10


def site_with(bed, laptop, count):
    """Returns a profile whose folder has so many copies of one real run."""
    root = f"/scratch/alice/runs-{count}"
    text = f'scratch = ["{root}"]'
    bed.up("run", "--artifact", bed.stub, "--", "true", site=bed.profile(text))
    original = bed.outside(root) / "clusters/run"
    plan = json.loads((original / "1/plan.json").read_text())
    shutil.rmtree(original / "1/runtime")  # `ls` does not read it
    for number in range(1, count):
        name = f"run-{number}"
        copy = shutil.copytree(original, original.with_name(name), symlinks=True)
        created = datetime.fromisoformat(plan["created"]) - timedelta(minutes=number)
        own = {"name": name, "job_name": f"{name}.0", "created": created.isoformat()}
        (copy / "1/plan.json").write_text(json.dumps(plan | own, indent=2))
    helpers.give_to_user(original.parent)
    return laptop.profile(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    seconds = defaultdict(list)
    with slurm_bed() as bed:
        laptop = Laptop(bed)
        sites = {count: site_with(bed, laptop, count) for count in (FEW, given.runs)}
        for _ in range(given.rounds + 1):
            for count, site in sites.items():
                began = time.perf_counter()
                listed = laptop.launcher("ls", "--site", site, "--ssh", "site").stdout
                seconds[count].append(time.perf_counter() - began)
                assert "run-1 " in listed, listed
    few = median(seconds[FEW][1:])  # the first round logs in
    rows = [(n, spread(each[1:]), f"{median(each[1:]) / few:.2f}") for n, each in seconds.items()]
    print_table(("ended runs", "s", f"against {FEW}"), rows)


if __name__ == "__main__":
    main()
