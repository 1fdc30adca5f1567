"""Our packing against that of Ray's own autoscaler. Ray is imported, and never started."""

import json
import random
import subprocess

from helpers import unpack_with_tar

from launcher.node.scaling.packing import Bin, judge

CASES = 1500
# For each case, prints whether Ray finds nodes for all the bundles.
ASK_RAY = """
import json, logging, sys
from functools import partial
from ray.autoscaler._private import resource_demand_scheduler as own
from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
logging.disable()
summary = NodeAvailabilitySummary({})
score = partial(own._default_utilization_scorer, node_availability_summary=summary)
answers = []
for groups, bundles, strategy in json.load(sys.stdin):
    types = {name: {"resources": has, "max_workers": most} for name, (has, most) in groups.items()}
    if strategy == "pack":
        bundles = [{key: sum(b.get(key, 0) for b in bundles) for key in set().union(*bundles)}]
    _, left = own.get_nodes_for(types, {}, "head", 100, bundles, score, strategy == "spread")
    answers.append(not left)
print(json.dumps(answers))
"""


def make_case(chance):
    def amounts(cpus, gpus):
        drawn = {"CPU": chance.choice(cpus), "GPU": chance.choice(gpus)}
        return {name: amount for name, amount in drawn.items() if amount} or {"CPU": 1}

    groups = {
        f"g{number}": (amounts([2, 4, 16, 48], [0, 0, 1, 4]), chance.randint(1, 6))
        for number in range(chance.randint(1, 3))
    }
    shapes = [amounts([0, 1, 1, 2, 8], [0, 0, 0.5, 1, 2]) for _ in range(2)]
    bundles = [shape for shape in shapes for _ in range(chance.randint(1, 5))]
    return groups, bundles, chance.choice(["", "spread", "pack"])


def verdict_of(groups, bundles, strategy, as_tasks=False):
    """The head's one CPU is taken, as by a driver or a Tune trial."""
    head = Bin("head", {"CPU": 1}, {}, {}, "0")
    offers = [Bin(name, has, has, {}) for name, (has, _) in groups.items()]
    wanted = [{"resources": each, "selector": [], "count": 1} for each in bundles]
    gangs = [] if as_tasks else [{"bundles": wanted, "strategy": strategy, "name": "ours"}]
    demand = {"pending": wanted if as_tasks else [], "gangs": gangs, "requested": []}
    return judge(demand, [head], offers, {name: most for name, (_, most) in groups.items()})


def test_what_ray_could_place_gets_nodes_and_nothing_waits_in_silence(ray_cpu, tmp_path, downloads):
    unpacked = unpack_with_tar(ray_cpu.path, tmp_path, downloads)
    cases = [make_case(random.Random(seed)) for seed in range(CASES)]
    argv = [unpacked / "bin/python", "-c", ASK_RAY]
    asked = subprocess.run(argv, input=json.dumps(cases), capture_output=True, text=True)
    assert not asked.returncode, asked.stderr
    answers = json.loads(asked.stdout)
    assert CASES / 5 < sum(answers) < CASES * 4 / 5
    for case, ray_can in zip(cases, answers, strict=True):
        groups, bundles, _ = case
        as_gang, as_tasks = verdict_of(*case), verdict_of(*case, as_tasks=True)
        assert bool(as_gang.new) != bool(as_gang.unmet or as_gang.waiting), case
        assert as_tasks.new or as_tasks.unmet or as_tasks.waiting, case
        if ray_can:
            assert not as_gang.unmet, case
            assert not as_tasks.unmet, case
            # The one difference: work without GPUs waits for the head's CPU, and gets no GPUs.
            spares_gpus = not any("GPU" in each for each in bundles)
            assert as_gang.new or (spares_gpus and any("GPU" in has for has, _ in groups.values()))
