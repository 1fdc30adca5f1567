"""The two layouts of qstat -f."""

import json
import re
import time

from .wire import SERVER

# v23.06.06 leaves unquoted what C reads as a number, JSON or not, unless zeros lead other digits.
NUMBER = re.compile(
    r"(?!0+[1-9])[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|0x0+|[+-]?(inf|infinity|nan)", re.IGNORECASE
)
WIDTH = 79


def json_value(value, depth):
    if not isinstance(value, dict):
        return str(value) if NUMBER.fullmatch(str(value)) else json.dumps(value)
    indent = "    " * depth
    members = (f'{indent}    "{key}":{json_value(x, depth + 1)}' for key, x in value.items())
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def as_json(jobs):
    document = {"timestamp": int(time.time()), "pbs_version": "23.06.06", "pbs_server": SERVER}
    return json_value(document | ({"Jobs": jobs} if jobs else {}), 0) + "\n"


def fields(attributes):
    for key, value in attributes.items():
        if key == "Variable_List":
            yield key, ",".join(f"{name}={text}" for name, text in value.items())
        elif isinstance(value, dict):
            yield from ((f"{key}.{name}", text) for name, text in value.items())
        else:
            yield key, value


def as_text(jobs, wide):
    lines = []
    for name, attributes in jobs.items():
        lines.append(f"Job Id: {name}")
        for key, value in fields(attributes):
            line = f"    {key} = {value}"
            while not wide and len(line.expandtabs()) > WIDTH:
                cut = WIDTH - 7 * line.startswith("\t")
                lines.append(line[:cut])
                line = f"\t{line[cut:]}"
            lines.append(line)
        lines.append("")
    return "".join(f"{line}\n" for line in lines)
