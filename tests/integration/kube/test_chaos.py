"""Clusters on the stub of Ray, each with a random fault at a random moment. See `make chaos`."""

import traceback
from concurrent.futures import ThreadPoolExecutor

from kube.chaos.checks import assert_all_is_true
from kube.chaos.run import Run
from kube.chaos.scenario import FAULTS, draw

RUNS_AT_ONCE = 5  # they share one bed, and spend most of their time waiting


def test_a_fault_gives_a_true_status_in_time_and_leaves_nothing(request, stage):
    first = request.config.getoption("--chaos-seed")
    seeds = range(first, first + request.config.getoption("--kube-chaos-runs"))

    def passes(seed):
        try:
            with Run(draw(seed), stage) as run:
                run.play()
                assert_all_is_true(run)
        except Exception:
            print(f"seed {seed} failed: {traceback.format_exc()}")
            return False
        ending = f"{run.status['ending']['cause']} in attempt {run.status['attempt']}"
        print(f"seed {seed}: {run.scenario.fault} hit {len(run.harmed)} pods, ended by {ending}")
        return True

    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        results = zip(seeds, pool.map(passes, seeds), strict=True)
        failed = [seed for seed, has_passed in results if not has_passed]
    assert not failed, f"to repeat one of {failed}: --chaos-seed=SEED --kube-chaos-runs=1"
    assert stage.user.bed.pod_processes() == []


def test_a_thousand_seeds_bring_every_fault_with_and_without_restarts():
    scenarios = [draw(seed) for seed in range(1000)]
    assert scenarios == [draw(seed) for seed in range(1000)]
    assert len({(each.fault, each.restarts) for each in scenarios}) == 2 * len(FAULTS)
