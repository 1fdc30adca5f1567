"""Work inside a cluster with a real Ray, from a laptop whose sshd forbids port forwarding."""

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
where = ray.remote(num_cpus=2)(lambda: os.environ["LAUNCHER_NODE_NAME"])
f"a task ran on {ray.get(where.remote())}" """
NOTEBOOK = {
    "cells": [{"cell_type": "code", "metadata": {}, "outputs": [], "source": CELL, "id": "a"}],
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
    laptop.write("first.ipynb", json.dumps(NOTEBOOK))
    words = ["--site", laptop.site, "--ssh", "closed", "--name", NAME, "--artifact", artifact]
    laptop.launcher("up", *words, "--nodes", 2, "--cpus", 2, "--head-cpus", 1, "--memory", "6G")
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
    script = "answer = 41; breakpoint(); raise SystemExit(answer)"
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
        terminal.type("py-spy dump --pid $(pgrep -f '^ray::' | head -1)\n")
        terminal.expect(r"main_loop \(ray/_private/worker.py")


@pytest.mark.extended
def test_a_task_stops_at_a_breakpoint_as_the_manual_says(lab):
    driver = lab.start("exec", NAME, "--", "python", "jobs/breakpoint_in_task.py")
    seen = next(line for line in driver.process.stdout if "ray debug" in line)
    nodes = lab.status(NAME)["nodes"]
    node = next((each for each in nodes if each["address"] in seen), nodes[0])
    with Terminal(lab, "shell", NAME, "--node", node["name"]) as terminal:
        terminal.type("RAY_DEBUG=legacy ray debug\n")
        terminal.expect("Enter breakpoint index")
        terminal.type("0\n")
        terminal.expect(r"\(Pdb\)")
        terminal.type("p number * 3\n")
        terminal.expect("63")
        terminal.type("continue\n")
        assert "doubled to 42" in driver.finish().stdout


RUN_IN_KERNEL = """
import json, sys, urllib.request, websocket
address, token = sys.argv[1].split("/lab?token=")
request = urllib.request.Request(f"{address}/api/kernels?token={token}", b"{}")
kernel = json.load(urllib.request.urlopen(request))["id"]
url = f"ws{address[4:]}/api/kernels/{kernel}/channels?token={token}"
channel = websocket.create_connection(url)
header = {"msg_id": "a", "msg_type": "execute_request", "session": "s", "version": "5.3"}
content = {"code": sys.argv[2], "silent": False}
message = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
channel.send(json.dumps({**message, "channel": "shell"}))
while json.loads(channel.recv())["msg_type"] != "execute_input":
    pass
"""


@pytest.mark.extended
def test_a_busy_kernel_keeps_a_cluster_and_an_idle_one_does_not(slurm_host, artifact, name):
    slurm = slurm_host
    slurm.up(name, "--artifact", artifact, "--idle-timeout", "25s")
    client = slurm.start("jupyter", name)
    link = client.process.stdout.readline().strip()
    code = f"import time; time.sleep(50); open('{name}.done', 'w').close()"
    slurm.run("python", "-c", RUN_IN_KERNEL, link, code)
    assert re.search(f"{name} has ended", client.finish().stderr)
    assert slurm.status(name)["ending"]["cause"] == "idle"
    assert (slurm.work / f"{name}.done").exists()
