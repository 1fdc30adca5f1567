"""The Python API, which every backend must pass. The tests share one cluster, and run in order.

A test file imports all of this, and gives the fixture `site`: a place, and options for `up`.
"""

import json
import select
import subprocess
import tempfile

import pytest
from helpers import eventually, patiently

NAME = "api"
TASKS = """
import os, time, ray

@ray.remote(max_retries=0)
def work(number, gate):
    # Not ray.get, which lends out the CPU: all tasks could then start before any node is added.
    gate.arrive.remote(ray.get_runtime_context().get_node_id()).future().result()
    while not gate.is_open.remote().future().result():
        time.sleep(0.5)
    return number

@ray.remote(num_cpus=0)
class Gate:
    def __init__(self):
        self.nodes, self.open = [], False
    def arrive(self, node):
        self.nodes.append(node)
    def arrivals(self):
        return self.nodes
    def is_open(self):
        return self.open
    def unlock(self):
        self.open = True
"""


class Session:
    """A Python process on the place's login host."""

    def __init__(self, place, python, env=None):
        self.place, self._said = place, tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipe, argv = subprocess.PIPE, place.argv([python, "jobs/session.py"], env=env)
        self._process = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=self._said, text=True
        )
        self.pid = self("import launcher, os\nos.getpid()")

    def _answer(self, code):
        print(json.dumps(code), file=self._process.stdin, flush=True)
        assert select.select([self._process.stdout], [], [], patiently(300))[0], self.said()
        return json.loads(self._process.stdout.readline() or json.dumps({"trace": "it died"}))

    def __call__(self, code):
        """The value of the code's last line."""
        answer = self._answer(code)
        assert "value" in answer, answer["trace"] + self.said()
        return answer["value"]

    def error(self, code):
        return self._answer(code)["error"]

    def said(self):
        self._said.seek(0)
        return self._said.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._said:
            self._process.communicate(timeout=patiently(300))


@pytest.fixture(scope="module")
def owner(site, driver_python):
    place, options = site
    options = {"site": place.site, "name": NAME, "cpus": 1, "memory": "3G", **options}
    options |= {"resources": {"licence": 2}, "object_store_memory": "200M"}
    extra = {"max": 2, "cpus": 1, "memory": "3G", "resource": {"rare": 1}}
    options |= {"workers": {"extra": extra}, "scale_down_after": "4s"}
    with Session(place, driver_python) as session:
        session(f"cluster = launcher.up(size='small', lease='{patiently(20)}s', **{options!r})\n0")
        yield session
    place.stop_everything()


def test_connect_is_native_on_a_node_and_a_client_elsewhere(owner):
    kind = owner("type(cluster.connect(namespace='ours')).__name__")
    assert kind == ("RayContext" if owner.place.site == "local" else "ClientContext")
    owner(f"{TASKS}\n0")
    asked = "(os.environ['LAUNCHER_CLUSTER'], ray.get_runtime_context().namespace)"
    assert owner(f"ray.get(ray.remote(lambda: {asked}).remote())") == [NAME, "ours"]
    assert owner("cluster.connect() is cluster.connect()")
    totals = owner("ray.cluster_resources()")
    assert (totals["licence"], totals["object_store_memory"]) == (2, 200 << 20)


def test_another_python_is_told_so_with_the_fix(owner):
    with Session(owner.place, "python") as other:
        said = other.error(f"launcher.get({NAME!r}).connect()")
    assert said.startswith(f"VersionError: {NAME} runs Python 3.12.")
    assert "this process has Python 3.10." in said
    assert 'try: a Python 3.12 here, with pip install "ray[default]==2.' in said


def test_jobs_is_rays_own_client_whatever_ray_address_says(owner):
    owner("os.environ['RAY_ADDRESS'] = 'http://127.0.0.1:1'\njobs = cluster.jobs()\n0")
    owner("os.environ.pop('RAY_ADDRESS')")
    assert owner("type(jobs).__module__") == "ray.dashboard.modules.job.sdk"
    assert owner("[job.type for job in jobs.list_jobs()]") == ["DRIVER"]


def test_it_shows_itself_as_a_table(owner):
    shown = owner("cluster._repr_html_()")
    assert f"<b>{NAME}</b>: running on {owner.place.site}" in shown
    assert "ends once idle for 30m" in shown
    assert f"<tr><td>{owner('cluster.nodes()[0].name')}</td><td>1</td>" in shown


def test_it_grows_to_three_nodes_and_back_while_tasks_run_and_none_is_lost(owner, driver_python):
    # The autoscaled group has no licence, so these tasks do not make it grow.
    owner("gate = Gate.remote()\nlicensed = work.options(resources={'licence': 1})\n0")
    owner("tasks = [licensed.remote(n, gate) for n in range(5)]\n0")
    with Session(owner.place, driver_python) as second:
        names = second(f"again = launcher.get({NAME!r})\n[n.name for n in again.scale(3).nodes]")
        assert len(set(names)) == 3
        assert second("again.connect()\nimport ray\nray.cluster_resources()['CPU']") == 3
        assert second("ray.cluster_resources()['licence']") == 6
    eventually(lambda: len(set(owner("ray.get(gate.arrivals.remote())"))) == 3)

    assert owner("[n.draining for n in cluster.scale(1, wait=False).nodes]") == [False, True, True]
    eventually(lambda: owner("[n.holds for n in cluster.nodes()]") == ["", "tasks", "tasks"])
    owner("gate.unlock.remote()")
    assert owner("len(cluster.scale(1).nodes)") == 1
    assert owner("ray.get(tasks)") == list(range(5))
    assert sorted(owner("cluster.status().events")) == [
        f"{n} was drained" for n in sorted(names[1:])
    ]
    eventually(lambda: owner.place.nodes_held(NAME) == 1)


def test_a_group_grows_from_nothing_for_its_tasks_and_shrinks_once_they_and_their_objects_go(owner):
    def groups():
        return owner("[node.group for node in cluster.nodes()]")

    owner("gate = Gate.remote()\nrare = work.options(resources={'rare': 1})\n0")
    owner("tasks = [rare.remote(number, gate) for number in range(3)]\n0")
    owner("hopeless = work.options(num_gpus=9).remote(0, gate)\n0")
    eventually(lambda: len(set(owner("ray.get(gate.arrivals.remote())"))) == 2)
    # A node takes tasks a moment before it has told the head that it is up.
    eventually(lambda: groups() == ["head", "extra", "extra"])
    labels = "sorted(node['Labels']['launcher/group'] for node in ray.nodes() if node['Alive'])"
    assert owner(labels) == ["extra", "extra", "head"]
    unmet = "no group of this cluster can meet the demand for {CPU: 1, GPU: 9}"
    eventually(lambda: unmet in owner("cluster.status().events"))

    # On the job's first host, which could not be given back before the other in any case.
    first = {"rare": 1, f"node:{owner('cluster.nodes()[1].address')}": 0.01}
    make = f"ray.remote(lambda: bytes(1 << 20)).options(max_retries=0, resources={first})"
    owner(f"kept = {make}.remote()\ngate.unlock.remote()\n0")
    assert owner("ray.get(tasks)") == [0, 1, 2]
    eventually(lambda: groups() == ["head", "extra"])
    assert owner("len(ray.get(kept))") == 1 << 20
    owner("ray.cancel(hopeless)\ndel kept\n0")
    eventually(lambda: groups() == ["head"])
    eventually(lambda: owner.place.nodes_held(NAME) == 1)
    asked = [event for event in owner("cluster.status().events") if "asked for" in event]
    assert sum(int(event.split()[3]) for event in asked) == 2


def test_killing_its_owner_releases_the_nodes(owner):
    owner.place.run("bash", "-c", f"kill -KILL {owner.pid}")
    owner.place.launcher("wait", NAME)
    ending = owner.place.status(NAME)["ending"]
    assert (ending["state"], ending["cause"]) == ("stopped", "lease")
    eventually(lambda: owner.place.nodes_held(NAME) == 0)
