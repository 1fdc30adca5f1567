"""Work inside a cluster from a laptop, and what becomes of a command whose client is lost."""

import json
import re

import pytest
from helpers import TESTS, eventually, give_to_user, needs
from terminal import Terminal

from launcher.build import builder
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search

NAME = "lab"
CELL = """import os, ray
ray.init(log_to_driver=False)
where = ray.remote(label_selector={"launcher/group": "workers"})
task = where(lambda: os.environ["LAUNCHER_NODE_NAME"])
f"a task ran on {ray.get(task.remote())}" """
NOT_RUN = {"metadata": {}, "outputs": [], "execution_count": None}
NOTEBOOK = {
    "cells": [{"cell_type": "code", "id": "a", "source": CELL, **NOT_RUN}],
    "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    "nbformat": 4,
    "nbformat_minor": 5,
}
GET = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"


@pytest.fixture(scope="module")
def artifact(slurm_host, downloads):
    spec = Search().find(TESTS / "envs/notebook").spec
    built = builder.build(spec, checked_lock(spec), downloads)
    file = built.copy_to(slurm_host.work / built.path.name, downloads).path
    give_to_user(file)
    yield f"site:{file}"
    file.unlink()
    slurm_host.empty_home()  # JupyterLab and IPython keep their settings there


@pytest.fixture(scope="module")
def lab(laptop, artifact):
    """A cluster with a real Ray, behind an sshd that forbids port forwarding."""
    laptop.write("first.ipynb", json.dumps(NOTEBOOK))
    words = ["--site", laptop.site, "--ssh", "closed", "--name", NAME, "--artifact", artifact]
    words += ["--setenv", "RAY_DEBUG=legacy"]
    laptop.launcher("up", *words, "--nodes", 2, "--cpus", 2, "--memory", "6G")
    yield laptop
    laptop.launcher("down", NAME)
    (laptop.work / "first.ipynb").unlink()


def worker_of(lab):
    return lab.status(NAME)["nodes"][1]["name"]


def test_chromium_runs_a_cell_that_starts_a_ray_task(lab):
    needs("chromium")
    client = lab.start("jupyter", NAME)
    link = client.process.stdout.readline().strip()
    assert link, client.finish().stderr
    address, token = link.split("/lab?token=")
    url = f"{address}/lab/tree/first.ipynb?token={token}"
    shown = lab.run("python", "jobs/notebook_in_browser.py", url).stdout
    assert shown.strip() == f"'a task ran on {worker_of(lab)}'"
    assert "403" in lab.run("python", "-c", GET, f"{address}/api/kernels", code=1).stderr
    client.signal("INT")
    client.finish()
    folder = lab.rack.outside(lab.status(NAME)["folder"])
    assert not any(token.encode() in f.read_bytes() for f in folder.rglob("*") if f.is_file())


def test_ray_serve_on_a_worker_answers_and_again_after_a_break(lab):
    worker = worker_of(lab)
    lab.launcher("exec", NAME, "--", "python", "jobs/serve_on_worker.py")
    client = lab.start("forward", NAME, 8000, "--node", worker)
    assert client.process.stdout.readline() == f"http://127.0.0.1:8000 -> {worker}:8000\n"

    def answer():
        return lab.run("python", "-c", GET, "http://127.0.0.1:8000", code=None).stdout

    assert eventually(answer) == f"served on {worker}\n"
    lab.cut()
    assert answer() == f"served on {worker}\n"
    client.signal("INT")
    assert "other users" not in client.finish().stderr


@pytest.mark.extended
def test_pdb_ipython_and_py_spy_work_on_a_terminal(lab):
    worker = worker_of(lab)
    script = "answer = 41\nbreakpoint()\nraise SystemExit(answer)"
    with Terminal(lab, "exec", NAME, "-t", "--", "python", "-c", script) as terminal:
        terminal.expect(r"\(Pdb\) ")
        terminal.type("answer += 1\ncontinue\n")
        assert terminal.exit_code() == 42
    with Terminal(lab, "shell", NAME, "--node", worker) as terminal:
        terminal.type("ipython\n")
        terminal.expect(r"In \[1\]")
        terminal.type("import ray; ray.init(); len(ray.nodes()) * 111\r")
        terminal.expect("222")
        terminal.type("exit\r")
        terminal.expect(rf"{worker}:\S*\$ ")
        terminal.type("py-spy dump --pid $(pgrep -f '^ray::(IDLE|ServeReplica)' | head -1)\n")
        terminal.expect(r"main_loop \(ray/_private/worker.py")


@pytest.mark.extended
def test_a_task_stops_at_a_breakpoint_as_the_manual_says(lab):
    driver = lab.start("exec", NAME, "--", "python", "jobs/breakpoint_in_task.py")
    seen = next(line for line in driver.process.stderr if "ray debug" in line)
    worker = lab.status(NAME)["nodes"][1]
    assert f"ip={worker['address']}" in seen
    with Terminal(
        lab, "exec", NAME, "--node", worker["name"], "-t", "--", "ray", "debug"
    ) as terminal:
        terminal.expect("Enter breakpoint index")
        terminal.type("0\n")
        terminal.expect(r"\(Pdb\)")
        terminal.type("p number * 3\n")
        terminal.expect("63")
        terminal.type("continue\n")
        assert "doubled to 42" in driver.finish().stdout


@pytest.mark.extended
def test_a_busy_kernel_keeps_a_cluster_and_an_idle_one_does_not(slurm_host, artifact, name):
    slurm = slurm_host
    slurm.up(name, "--artifact", artifact, "--idle-timeout", "25s")
    client = slurm.start("jupyter", name)
    link = client.process.stdout.readline().strip()
    code = f"import time; time.sleep(50); open('{name}.done', 'w').close()"
    slurm.run("python", "jobs/run_cell.py", link, code, "detached")
    assert re.search(f"{name} has ended", client.finish().stderr)
    assert slurm.status(name)["ending"]["cause"] == "idle"
    assert (slurm.work / f"{name}.done").exists()


IMPATIENT = "impatient"
# Each runs `sleep 720`, and all but the first have more input than they read.
CLIENTS = [
    "exec {where} -- sleep 720",
    "exec {where} -- sleep 720 < <(yes)",
    "exec {where} -t -- sleep 720 < <(yes)",
    "shell {where} < <(echo sleep 720; yes)",
]


@pytest.fixture(scope="module")
def impatient(slurm_host):
    """The nodes of a cluster on the stub that soon gives up on a silent client."""
    site = slurm_host.profile('lost_timeout = "10s"')
    slurm_host.up(IMPATIENT, "--artifact", slurm_host.stub, site=site, nodes=2)
    yield [node["name"] for node in slurm_host.status(IMPATIENT)["nodes"]]
    slurm_host.launcher("down", IMPATIENT)


def count_sleepers(rack, nodes):
    return sum(list(rack.survey(node)["processes"].values()).count("sleep 720") for node in nodes)


def start_sleepers(place, rack, nodes, options=""):
    """Starts every kind of client for every node, and returns them once their commands run."""
    clients = []
    for node in nodes:
        for client in CLIENTS:
            words = client.format(where=f"{IMPATIENT} --node {node} {options}")
            clients.append(place.background("bash", "-c", f"exec launcher {words}", quiet=True))
    eventually(lambda: count_sleepers(rack, nodes) == len(clients))
    return clients


def test_commands_stop_when_their_clients_are_killed(slurm_host, impatient):
    for client in start_sleepers(slurm_host, slurm_host, impatient):
        client.signal("TERM")
        client.finish()
    eventually(lambda: count_sleepers(slurm_host, impatient) == 0)
    assert slurm_host.status(IMPATIENT)["state"] == "running"


def test_commands_stop_when_the_laptops_network_vanishes(laptop, impatient):
    rack = laptop.rack
    clients = start_sleepers(laptop, rack, impatient, f"--site {laptop.site} --ssh site")
    rack.as_root("laptop", "ip", "link", "set", "eth0", "down")
    try:
        eventually(lambda: count_sleepers(rack, impatient) == 0)
    finally:
        rack.as_root("laptop", "ip", "link", "set", "eth0", "up")
    assert {client.finish().returncode for client in clients} == {125}
    assert rack.status(IMPATIENT)["state"] == "running"
