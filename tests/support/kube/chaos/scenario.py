"""Draws a run from its seed."""

import random
from dataclasses import dataclass

# Each is known by a key that appears in the cluster's ConfigMap at that moment.
MOMENTS = {
    "created": "plan.json",
    "submitted": "allocations.1.json",
    "started": "attempts.1.started",
    "starting": "attempts.1.head.json",
    "running": "attempts.1.ready.json",
    "stopping": "attempts.1.outcome",
}
# The first moment at which each can be brought about.
FAULTS = {
    "delete pod": "submitted",
    "lose pod": "submitted",
    "kill node": "started",
    "kill agent": "started",
    "kill raylet": "running",
    "suspend": "submitted",
    "cut off head": "started",
    "kill client": "created",
    "down": "created",
    "scale": "running",
    "scale and kill": "running",
}


@dataclass(frozen=True)
class Scenario:
    seed: int = 0
    nodes: int = 1
    has_group: bool = False  # whether the workers are a named group
    restarts: int = 0
    exit_code: int = 0
    is_far_away: bool = False  # whether `up` goes over the slow link, as the observers do
    fault: str = ""
    rank: int = 0  # 0 hits the head, and any other a worker
    moment: str = "running"
    delay: float = 0  # seconds from the moment to the fault
    seconds: float = 0  # how long a passing fault lasts
    races: bool = False  # whether the command may end while the fault takes effect


def draw(seed):
    dice = random.Random(seed)
    nodes = dice.randint(1, 3)
    fault = dice.choice(list(FAULTS))
    moments = list(MOMENTS)
    moment = dice.choice([*moments[moments.index(FAULTS[fault]) :], "running"])
    return Scenario(
        seed=seed,
        nodes=nodes,
        has_group=nodes > 1 and dice.random() < 0.5,
        restarts=int(dice.random() < 0.5),
        exit_code=dice.choice([0, 7]),
        is_far_away=dice.random() < 0.25,
        fault=fault,
        rank=dice.choice([0, dice.randrange(nodes), nodes - 1]),
        moment=moment,
        delay=round(dice.choice([0, 0.1, 1]) * dice.random(), 3),
        seconds=round(dice.uniform(0.5, 10), 1),
        races=moment == "stopping" or dice.random() < 0.25,
    )
