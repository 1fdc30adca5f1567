"""Imports each module that is named, and prints as JSON the error of each, or null."""

import importlib
import json
import sys

errors = {}
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
        errors[name] = None
    except Exception as error:
        errors[name] = f"{type(error).__name__}: {error}"
print(json.dumps(errors))
