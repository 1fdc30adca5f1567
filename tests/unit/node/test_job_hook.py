"""A worker gets its job's variables and folder, with a second start of Python only if need be."""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import pytest
from helpers import output_of

from launcher.node.access.jobs import answer_process
from launcher.node.host import python_hooks

WORKER = """import json, os, sys, helper
print(json.dumps({
    "argv": sys.argv, "path": sys.path[:2], "name": __name__, "folder": os.getcwd(),
    "value": os.environ[sys.argv[1]], "started_as": open("/proc/self/cmdline").read(),
}))"""


@pytest.mark.parametrize(
    ("variable", "options", "starts_again"),
    [("RAY_X", ["-s"], False), ("LD_LIBRARY_PATH", [], True), ("RAY_X", ["-O"], True)],
)
def test_a_worker_is_the_same_either_way(tmp_path, monkeypatch, variable, options, starts_again):
    monkeypatch.setattr(python_hooks.sysconfig, "get_path", lambda _: str(tmp_path / "read-only"))
    ray, work = tmp_path / "ray", tmp_path / "work"
    files = {ray / "setup_worker.py": "exit(1)", ray / "worker.py": WORKER, work / "helper.py": ""}
    for file, text in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    env = {**os.environ, "PYTHONNOUSERSITE": "1"}
    address = f"\0{os.urandom(8).hex()}"
    hooks = python_hooks.PythonHooks(tmp_path / "hooks", is_environment_private=False)
    hooks.add(env, "job", address, "LAUNCHER_TICKET", "LAUNCHER_CODE", "code-")
    context = {"env_vars": {"LAUNCHER_TICKET": "t"}, "py_executable": sys.executable}
    argv = [sys.executable, ray / "setup_worker.py", *options, ray / "worker.py", variable]
    argv += [f"--serialized-runtime-env-context={json.dumps(context)}", "--language=PYTHON"]
    jobs = {"t": {"workdir": str(work), "variables": {variable: "given"}}}

    with socket.create_server(address, family=socket.AF_UNIX) as agent:
        threading.Thread(target=lambda: answer_process(agent.accept()[0], jobs.get)).start()
        seen = json.loads(output_of(*argv, env=env))
    assert ("setup_worker" not in seen.pop("started_as")) == starts_again
    assert list(map(Path, seen.pop("path"))) == [ray, work]
    expected = {"name": "__main__", "folder": str(work), "value": "given"}
    assert seen == {"argv": [f"{ray}/worker.py", variable], **expected}
