"""What a cluster has kept of the jobs that Ray no longer knows, after a restart or the end."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from launcher.node.protocol.constants import JOB_LIST

_UNFINISHED = {"status": "FAILED", "message": "Ray ended before this job was seen to end."}


class JobHistory:
    def __init__(self, read: Callable[[str], bytes]) -> None:
        """`read` gives a file of the results' folder for jobs, or b"" if there is none."""
        self._read = read

    @cached_property
    def jobs(self) -> dict[str, dict[str, Any]]:
        """Each job as Ray has last described it, by its ID."""
        saved = json.loads(self._read(JOB_LIST) or "{}")
        return {
            name: facts | _UNFINISHED if facts["status"] in ("PENDING", "RUNNING") else facts
            for name, facts in saved.items()
        }

    def log_of(self, job: str) -> bytes:
        return self._read(f"{job}.log")
