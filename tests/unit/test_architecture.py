"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import graphlib
import re

import grimp
import pytest

from launcher.util import paths

BACKEND_NAMES = {"local", "slurm", "pbs", "kuberay", "kube", "slurm_step", "pbs_step"}
SCHEDULER_WORDS = re.compile(r"SLURM|SBATCH|PBS_|\b(sbatch|srun|squeue|scancel|qsub|qstat|qdel)\b")


def modules_outside_the_backends():
    for file in sorted(paths.PACKAGE.rglob("*.py")):
        name = file.relative_to(paths.PACKAGE).as_posix()
        if not name.startswith(("backends/", "node/pod/", "node/protocol/pod_")):
            yield name, ast.parse(file.read_text())


def test_no_modules_import_each_other_even_inside_functions():
    graph = grimp.build_graph("launcher", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    try:
        order = list(graphlib.TopologicalSorter(imports).static_order())
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))
    assert order.index("launcher.backends.base") < order.index("launcher.backends.registry")


def test_no_code_outside_the_backends_names_one():
    found = []
    for name, tree in modules_outside_the_backends():
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        # The one exception is the key under which version 1 of plan.json has a backend's own data.
        allowed = {"kube"} if name == "config/plan.py" else set()
        for node in ast.walk(tree):
            text = node.value if isinstance(node, ast.Constant) else None
            if not isinstance(text, str) or id(node) in docstrings:
                continue
            if text in BACKEND_NAMES - allowed or SCHEDULER_WORDS.search(text):
                found.append(f"{name}:{node.lineno}: {text}")
    assert found == []


def test_no_shared_script_calls_a_scheduler():
    found = []
    for file in sorted(paths.shipped("scripts").rglob("*.sh")):
        if not file.name.startswith(("slurm", "pbs")):
            code = [
                line for line in file.read_text().splitlines() if not line.strip().startswith("#")
            ]
            found += [f"{file.name}: {line}" for line in code if SCHEDULER_WORDS.search(line)]
    assert found == []
