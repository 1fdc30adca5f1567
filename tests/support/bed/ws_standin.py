"""Stand-ins for ws_allocate, ws_find and ws_list of hpc-workspace, with one file system."""

import fnmatch
import getopt
import json
import re
import sys
import time
from pathlib import Path

ROOT = Path("/scratch/ws")
RECORDS = ROOT / ".records"
FILE_SYSTEM = "ws"
DAY, MOST_DAYS, EXTENSIONS = 86400, 60, 3


def fail(message, code=255):
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(code)


def folder_of(name):
    return ROOT / f"alice-{name}"


def workspaces():
    return {path.name: json.loads(path.read_text()) for path in sorted(RECORDS.glob("*"))}


def ws_allocate(options, name, days="1"):
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        fail("Illegal workspace name, use characters and numbers, -,. and _ only!", 1)
    now, record = time.time(), workspaces().get(name)
    expires = now + min(int(days), MOST_DAYS) * DAY
    if "-x" in options:
        if not record:
            fail("workspace does not exist, can not be extended!")
        if not record["extensions"]:
            fail("no more extensions.")
        action = "extending"
        record.update(expires=expires, extensions=record["extensions"] - 1)
    elif record:
        action = "reusing"
    else:
        action, record = "creating", {"created": now, "expires": expires, "extensions": EXTENSIONS}
        folder_of(name).mkdir(mode=0o700, exist_ok=True)
    RECORDS.mkdir(exist_ok=True)
    (RECORDS / name).write_text(json.dumps(record))
    print(f"Info: {action} workspace.", file=sys.stderr)
    print(folder_of(name))
    print(f"remaining extensions  : {record['extensions']}", file=sys.stderr)
    print(f"remaining time in days: {round((record['expires'] - now) / DAY)}", file=sys.stderr)


def ws_find(options, name):
    if name not in workspaces():
        fail("no such workspace")
    print(folder_of(name))


def ws_list(options, pattern="*"):
    for name, record in workspaces().items():
        if not fnmatch.fnmatchcase(name, pattern):
            continue
        if "-s" in options:
            print(name)
            continue
        days, seconds = divmod(int(record["expires"] - time.time()), DAY)
        print(f"id: {name}")
        for label, value in {
            "workspace directory": folder_of(name),
            "remaining time": f"{days} days {seconds // 3600} hours" if days >= 0 else "expired",
            "creation time": time.ctime(record["created"]),
            "expiration date": time.ctime(record["expires"]),
            "filesystem name": FILE_SYSTEM,
            "available extensions": record["extensions"],
        }.items():
            print(f"     {label:<21}: {value}")


def main(command, words):
    options, arguments = getopt.gnu_getopt(words, "F:r:m:c:xgs")
    commands = {"ws_allocate": ws_allocate, "ws_find": ws_find, "ws_list": ws_list}
    commands[command](dict(options), *arguments)
