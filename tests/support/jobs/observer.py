"""Asks for a cluster's status all the time, and prints each new answer as a line of JSON.

It stops once the file NAME.seen exists. The scheduler's answers reach it late, by up to 2 s.
"""

import json
import random
import sys
import time
from pathlib import Path

import msgspec

import launcher
from launcher.lifecycle import status

name, site = sys.argv[1:3]
options = {"ssh": sys.argv[3]} if sys.argv[3:] else {}
ask_at_once = status.ask


def ask_slowly(attempts):
    answers = ask_at_once(attempts)
    time.sleep(random.choice([0, 0.2, 2]) * random.random())
    return answers


status.ask = ask_slowly
earlier = None
print("polling", file=sys.stderr, flush=True)
while not Path(f"{name}.seen").exists():
    try:
        found = [each for each in launcher.list_statuses(site, **options) if each.name == name]
    except launcher.LauncherError as error:
        print(error, file=sys.stderr)
        found = []
    for each in found:
        answer = {"state": each.state, "attempt": each.attempt, "ending": each.ending}
        if answer != earlier:
            print(json.dumps(msgspec.to_builtins(answer)), flush=True)
        earlier = answer
    time.sleep(0.2)
