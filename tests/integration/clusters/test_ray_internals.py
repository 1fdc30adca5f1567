"""A real Ray starts with and without the forking of its daemons, and has all that is patched."""

import json
import re

import pytest

# A task on each node prints the command lines of that node's raylet and log monitor.
DAEMONS = """
import json, os, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

@ray.remote
def daemons():
    import psutil

    raylet = next(p for p in psutil.Process().parents() if p.name() == "raylet")
    siblings = [" ".join(p.cmdline()) for p in raylet.parent().children()]
    monitor = next(words for words in siblings if "log_monitor" in words)
    found = {"raylet": " ".join(raylet.cmdline()), "log_monitor": monitor.strip()}
    return os.environ["LAUNCHER_NODE_NAME"], found

ray.init()
places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
tasks = [daemons.options(scheduling_strategy=place).remote() for place in places]
print(json.dumps(dict(ray.get(tasks))))
"""


def daemons_of_two_nodes(local, name, *options):
    done = local.up(name, *options, "--", "python", "-c", DAEMONS, nodes=2)
    nodes = json.loads(done.stdout)
    assert sorted(nodes) == local.node_names(2)
    for node in nodes:
        log = local.launcher("logs", name, "--node", node).stdout
        assert "ray start" in log
        assert not re.search("this Ray (lacks|did not)", log)
    local.assert_clean()
    return nodes.values()


def test_a_ray_that_is_not_forked_runs_tasks_on_two_nodes(local, name):
    for node in daemons_of_two_nodes(local, name, "--setenv", "LAUNCHER_PLAIN_START=1"):
        assert "dashboard/agent.py" in node["raylet"]
        assert "agent-link.py" not in node["raylet"]
        # A fork has no command line of its own.
        assert "/log_monitor.py --" in node["log_monitor"]


@pytest.mark.extended
def test_the_same_signs_show_a_ray_that_is_forked(local, name):
    for node in daemons_of_two_nodes(local, name):
        assert node["raylet"].count("agent-link.py") == 2
        assert node["log_monitor"] == "ray::log_monitor"
