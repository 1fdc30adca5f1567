"""A Python session driven over a pipe: each line of input is code, and gets one line in answer."""

import json
import os
import sys
import traceback

answers, names = os.fdopen(os.dup(1), "w", buffering=1), {}
os.dup2(2, 1)
for line in sys.stdin:
    *statements, last = json.loads(line).strip().split("\n")
    try:
        exec("\n".join(statements), names)
        answer = {"value": eval(last, names)}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
    print(json.dumps(answer, default=repr), file=answers)
