"""Writes the records of clusters that never ran, for tests of what finds and lists them."""

import json
import os
import shutil
import time
import uuid
from datetime import datetime, timezone

from helpers import TESTS

from launcher.util import paths

SAMPLES = TESTS / "formats/v1"
HOUR = 3600


def store_run(name, run=1, *, code=0, job="", age=None, used=90, root=None, **plan):
    """Returns the folder of a cluster on `local`. With `code=None` it has not ended.

    Such a cluster's process is on another host, so its state is unknown and `down` would wait.
    """
    folder = (root or paths.state_dir() / "local") / "clusters" / name / str(run)
    shutil.copytree(SAMPLES / "clusters/sample/1", folder)
    created = int(time.time()) - ((100 - run) * HOUR if age is None else age)
    plan |= {"name": name, "job_name": f"{name}.{uuid.uuid4().hex[:8]}"}
    plan["created"] = datetime.fromtimestamp(created, timezone.utc).isoformat()
    _update(folder / "plan.json", plan)
    _update(folder / "allocations/1.json", {"job": job})
    attempt = folder / "attempts/1"
    (folder / "output").mkdir()
    (attempt / "stdout").write_text(f"output of {name}/{run}\n")
    (attempt / "outcome").write_text(f"exited {code} running 0\n")
    for file in attempt.rglob("*"):
        set_time(file, created)
    set_time(attempt / "finished", created + used)
    if code is None:
        (attempt / "outcome").unlink()
        (attempt / "finished").unlink()
    return folder


def store_bookmarks():
    """Adds an ended cluster behind ssh and one on Kubernetes, as the first release saved them."""
    shutil.copytree(SAMPLES / "state", paths.state_dir(), dirs_exist_ok=True)
    files = paths.state_dir().glob("bookmarks/*.json")
    return {json.loads(file.read_text())["plan"]["site"]: file for file in files}


def set_time(file, moment):
    os.utime(file, (moment, moment))


def _update(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
