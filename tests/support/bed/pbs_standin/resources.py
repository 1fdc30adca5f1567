"""What a job asks for with -l, and where that fits."""

import re

from .wire import Refusal

NODES = ("n1", "n2", "n3")
CAPACITY = {"ncpus": 48, "mem": 186 * 2**20, "ngpus": 2}  # mem in kb
NODE_TYPE = "rome"
CHUNK_VALUES = dict.fromkeys(("ncpus", "ngpus", "mpiprocs", "ompthreads"), r"\d+")
CHUNK_VALUES |= {"mem": r"(?i)\d+[kmgt]?b?", "node_type": ".+", "host": ".+"}
ILLEGAL = "Illegal attribute or resource value"


def seconds(walltime):
    if not re.fullmatch(r"\d+(:\d+){0,2}", walltime):
        raise Refusal(166, f"{ILLEGAL} Resource_List.walltime")
    return sum(int(part) * 60**power for power, part in enumerate(walltime.split(":")[::-1]))


def clock(total):
    return f"{total // 3600:02}:{total // 60 % 60:02}:{total % 60:02}"


def amount(chunk, name):
    if name != "mem":
        return int(chunk.get(name, 0))
    number, unit = re.match(r"(\d+)([kmgt]?)", chunk.get(name, "0").lower()).groups()
    return int(number) * 1024 ** " kmgt".index(unit or " ") // 1024


def shown(name, value):
    return f"{value}kb" if name == "mem" else value


def chunks_of(select):
    chunks = []
    for part in select.split("+"):
        fields = part.split(":")
        count = int(fields.pop(0)) if fields[0].isdigit() else 1
        if not count:
            raise Refusal(166, ILLEGAL)
        if not all("=" in field for field in fields):
            raise Refusal(166, f"{ILLEGAL} Resource_List.select")
        chunk = dict(field.split("=", 1) for field in fields)
        for name, value in chunk.items():
            if name not in CHUNK_VALUES:
                raise Refusal(187, f"Unknown resource: {name}")
            if not re.fullmatch(CHUNK_VALUES[name], value):
                raise Refusal(166, f"{ILLEGAL} select.{name}")
        chunks += [{"ncpus": "1", **chunk}] * count
    return chunks


def resource_list(asked):
    for name in sorted(asked.keys() - {"select", "place", "walltime"}):
        if name in CHUNK_VALUES:
            reason = '"-lresource=" cannot be used with "select" or "place"'
            raise Refusal(5, f"{reason}, resource is: {name}")
        raise Refusal(187, f"Unknown resource Resource_List.{name}")
    listed = {"select": "1:ncpus=1", "place": "free" if "select" in asked else "pack", **asked}
    if "walltime" in asked:
        listed["walltime"] = clock(seconds(asked["walltime"]))
    chunks = chunks_of(listed["select"])
    for name in (*CAPACITY, "mpiprocs"):
        if any(name in chunk for chunk in chunks):
            listed[name] = shown(name, sum(amount(chunk, name) for chunk in chunks))
    return dict(sorted({**listed, "nodect": len(chunks)}.items()))


def place(job, running):
    """Returns a host for each chunk, or else the reason why there is none."""
    free = {node: dict(CAPACITY) for node in NODES}
    for other in running:
        for node, chunk in zip(other.hosts, other.chunks, strict=True):
            if node in other.released:
                continue
            if "excl" in job.place + other.place:
                free[node] = dict.fromkeys(CAPACITY, 0)
            for name in CAPACITY:
                free[node][name] = max(0, free[node][name] - amount(chunk, name))

    def lacking(name, asked):
        left, total = sum(node[name] for node in free.values()), CAPACITY[name] * len(NODES)
        figures = "R: {} A: {} T: {}".format(*(shown(name, x) for x in (asked, left, total)))
        return None, f"Insufficient amount of resource: {name} ({figures})"

    for name in CAPACITY:
        asked = sum(amount(chunk, name) for chunk in job.chunks)
        if asked > sum(node[name] for node in free.values()):
            return lacking(name, asked)
    if "scatter" in job.place and len(job.chunks) > len(NODES):
        return None, "Not enough total nodes available"
    hosts = []
    for chunk in job.chunks:
        if (kind := chunk.get("node_type", NODE_TYPE)) != NODE_TYPE:
            return None, f"Insufficient amount of resource: node_type ({kind} != {NODE_TYPE})"
        short_of = "ncpus"
        for node in NODES:
            if chunk.get("host", node) != node or ("scatter" in job.place and node in hosts):
                continue
            if short := [name for name in CAPACITY if amount(chunk, name) > free[node][name]]:
                short_of = short[0]
                continue
            hosts.append(node)
            for name in CAPACITY:
                free[node][name] -= amount(chunk, name)
            break
        else:
            return lacking(short_of, amount(chunk, short_of))
    return hosts, None
