"""A pod's further environments, which are tarballs that it unpacks beside its image's own.

So an update replaces no pod. It keeps the pods' files and their place in Kueue, and pulls no image.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from typing import Any, NoReturn

from ..host.context import NodeContext
from ..protocol.constants import FIRST_ENVIRONMENT, KEPT
from ..protocol.errors import NodeError
from ..protocol.pod_layout import HOME
from ..protocol.schema import Revision
from ..updates.environments import Environments

_FOLDER = HOME / "environments"
_IMAGE_VARIABLE = "LAUNCHER_POD_IMAGE"  # has the image's Python and variables, for going back
# A tarball's first piece is eight bytes, and then a tar of its decompressor.
_UNPACK = """set -o pipefail; blobs=$1 first=$2 tools=$3 prefix=$4
cd "$blobs" && mkdir -p "$tools" "$prefix" && tail -c +9 "$first" | tar -x -C "$tools" &&
  xargs cat | "$tools/bin/zstd" -dc | tar -x --no-same-owner -C "$prefix" &&
  "$prefix/bin/python" -EsS "$prefix/bin/conda-unpack" && : >"$prefix.whole"
"""
_ACTIVATE = 'source "$0/bin/activate"; exec "$0/bin/python" "$@"'


class PodEnvironments(Environments):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        if not context.is_head:  # it tells the head of a failure, and follows the next head
            self._verdict = KEPT

    def stage(self, revision: Revision) -> None:
        prefix = _FOLDER / revision["environment"]
        blobs = self._context.updates_dir / "blobs"
        if is_staged(revision["environment"]):
            return
        shutil.rmtree(prefix, ignore_errors=True)
        words = [blobs, revision["pieces"][0], _FOLDER / "tools", prefix]
        argv = ["bash", "-c", _UNPACK, "bash", *map(str, words)]
        names = "\n".join(revision["pieces"]).encode()
        # The agent's main thread may collect the exit code first, so the mark tells of success.
        done = subprocess.run(argv, input=names, stderr=subprocess.PIPE)
        if not is_staged(revision["environment"]):
            problem = done.stderr.decode(errors="replace")[-600:]
            raise NodeError(f"the new environment could not be unpacked\n{problem}")

    def drop_others(self) -> None:
        for path in _FOLDER.glob("*"):
            if path.stem != self._context.environment_id:
                shutil.rmtree(path, ignore_errors=True)
                path.unlink(missing_ok=True)

    def leave_for(self, environment: str) -> None:
        """Does nothing, since this process itself becomes the next agent."""

    def _set_for_later_nodes(self) -> None:
        """Does nothing, since a later pod starts in the image and then follows the head."""


class Image:
    """The Python and the variables that the pod's container began with."""

    def __init__(self) -> None:
        saved = os.environ.pop(_IMAGE_VARIABLE, "")
        first = [sys.executable, sys.prefix, dict(os.environ)]
        facts: list[Any] = json.loads(saved) if saved else first
        self._python, self._prefix, self._variables = facts

    def exec_python(self, environment: str, arguments: list[str]) -> NoReturn:
        if environment == FIRST_ENVIRONMENT:
            os.execve(self._python, [self._python, *arguments], self._variables)
        env = {_IMAGE_VARIABLE: json.dumps([self._python, self._prefix, self._variables])}
        # Nothing of the image's own environment may be found in place of the new one.
        for name, value in self._variables.items():
            kept = [
                each for each in value.split(":") if not f"{each}/".startswith(f"{self._prefix}/")
            ]
            if kept and name != "BASH_ENV":
                env[name] = ":".join(kept)
        os.execvpe("bash", ["bash", "-c", _ACTIVATE, str(_FOLDER / environment), *arguments], env)


def is_staged(environment: str) -> bool:
    return environment == FIRST_ENVIRONMENT or (_FOLDER / f"{environment}.whole").exists()
