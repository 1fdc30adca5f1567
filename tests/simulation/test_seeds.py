"""Runs the simulation of a cluster's life. See `make simulate`."""

import pytest
from simulation.runner import failure_of

SEEDS_IN_A_TEST = 250


def pytest_generate_tests(metafunc):
    first = metafunc.config.getoption("--first-seed")
    seeds = range(first, first + metafunc.config.getoption("--seeds"))
    parts = [seeds[at : at + SEEDS_IN_A_TEST] for at in range(0, len(seeds), SEEDS_IN_A_TEST)]
    if "seeds" in metafunc.fixturenames:
        metafunc.parametrize("seeds", parts, ids=lambda part: f"{part[0]}-{part[-1]}")


def test_no_seed_breaks_a_promise(seeds):
    for seed in seeds:
        if failure := failure_of(seed):
            pytest.fail(f"{failure}\nagain: make simulate SEED={seed} SEEDS=1", pytrace=False)
