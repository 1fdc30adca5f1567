"""Asks for `status` and `ls` all the time. It is one process, since each start costs a second.

It is given a folder, in which each file names a cluster. Until that file is removed, each new
answer about the cluster is appended to it as a line of JSON.
"""

import json
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec

import launcher

SITE = "openshift"
PAUSE = 0.1
APPEND = os.O_WRONLY | os.O_APPEND  # it does not make a file again that has been removed


def look(ask, files, earlier):
    """Notes the statuses that `ask` returns, unless they are the `earlier` ones. Returns them."""
    try:
        answers = {status.name: {"status": status} for status in ask()}
    except launcher.LauncherError as error:
        answers = {file.name: {"error": str(error)} for file in files}
    except Exception:
        answers = {file.name: {"crash": traceback.format_exc()} for file in files}
    for file in files:
        answer = answers.get(file.name)
        if answer and answer != earlier.get(file.name):
            with suppress(FileNotFoundError), open(os.open(file, APPEND), "a") as lines:
                lines.write(json.dumps(msgspec.to_builtins(answer)) + "\n")
    time.sleep(PAUSE)
    return answers


def poll_ls(folder):
    answers = {}
    while True:
        answers = look(lambda: launcher.list_statuses(SITE), list(folder.iterdir()), answers)


def poll_status(file):
    answers = {}
    while file.exists():
        answers = look(lambda: [launcher.get(file.name, SITE).status()], [file], answers)


def main(folder):
    launcher.list_statuses(SITE)  # so that no two threads import the same module at once
    threading.Thread(target=poll_ls, args=[folder], daemon=True).start()
    print("polling", flush=True)
    known = set()
    while True:
        for file in set(folder.iterdir()) - known:
            known.add(file)
            threading.Thread(target=poll_status, args=[file], daemon=True).start()
        time.sleep(PAUSE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
