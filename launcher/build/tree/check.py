"""Checks quickly that an installed tree can run Ray, without starting a cluster."""

from __future__ import annotations

from pathlib import Path

from launcher.errors import BuildError
from launcher.util.subprocess import run_program

_PIN_HINT = "pin the package that the message points to at a version that this Ray supports"
# One process imports Ray once.
_ALL_AT_ONCE = """
import ctypes, runpy, ssl, sys, ray.dashboard.optional_deps
sys.argv = [sys.argv[1], "start", "--help"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def check_tree(root: Path) -> None:
    """Raises BuildError unless Python, Ray's command line, dashboard and daemons all load."""
    python = root / "bin/python"
    env = {"PATH": f"{root}/bin:/usr/bin:/bin", "LC_ALL": "C.UTF-8", "HOME": str(root.parent)}

    def run(what: str, *argv: str | Path, hint: str = _PIN_HINT, **extra: str) -> str:
        failure = f"the build failed its check: {what}"
        return run_program(
            argv, error=BuildError, failure=failure, hint=hint, env=env | extra, timeout=600
        ).stdout

    try:
        run("", python, "-IB", "-c", _ALL_AT_ONCE, root / "bin/ray")
    except BuildError:  # one by one, they say which part it was
        run("Python does not run", python, "-IB", "-c", "import ctypes, ssl", hint="")
        run("Ray's command line does not run", python, "-IB", root / "bin/ray", "start", "--help")
        dashboard = "import ray.dashboard.optional_deps"
        run("Ray's dashboard does not load", python, "-IB", "-c", dashboard)
    if not any(root.glob("lib/python*/site-packages/ray/dashboard/client/build")):
        raise BuildError(
            "the build failed its check: Ray's dashboard has no pages, so it cannot start",
            hint="conda's ray-default beside its ray-core, or else ray[default] from pip",
        )
    for name in ("raylet/raylet", "gcs/gcs_server"):
        program = next(root.glob(f"lib/python*/site-packages/ray/core/src/ray/{name}"), None)
        if not program:
            raise BuildError(f"the build failed its check: Ray has no {name}")
        # With this variable the loader lists the libraries and exits, as it does for ldd.
        listing = run(
            f"{program.name} does not load", program, hint="", LD_TRACE_LOADED_OBJECTS="1"
        )
        if missing := [line.strip() for line in listing.splitlines() if "not found" in line]:
            raise BuildError(
                f"the build failed its check: {program.name} lacks a library",
                detail="\n".join(missing),
                hint="build on a host that has it, as the compute nodes must",
            )
