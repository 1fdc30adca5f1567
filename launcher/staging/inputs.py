"""The inputs of a new cluster, and what they mean for its working folder and its nodes."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from launcher.config.plan import Input, Resources
from launcher.config.request import Request
from launcher.errors import RequestError
from launcher.inputs.delivery import Inputs
from launcher.inputs.sources import merged, parse_inputs
from launcher.node.protocol import inputs as protocol
from launcher.sites import Site
from launcher.staging.site_folder import cache_for
from launcher.util.units import show_size


def plan_inputs(request: Request, workdir: Path | None, earlier: Sequence[Input] | None) -> Inputs:
    """`earlier` are those of a run that is repeated. Each option that is given replaces its own."""
    shared = request.options.inputs or ()
    local = request.options.local_inputs or ()
    kept = []
    if earlier is not None:
        shared = shared if "inputs" in request.explicit_options else ()
        local = local if "local_inputs" in request.explicit_options else ()
        kept = [each for each in earlier if not (local if each.is_local else shared)]
    planned = merged([*kept, *parse_inputs(shared, local, workdir)])
    if not planned:
        return Inputs()
    inputs = Inputs(planned, cache_for(request), request.secret_files)
    inputs.require_present()
    return inputs


def require_disks(inputs: Iterable[Input], site: Site, resources: Resources) -> None:
    """Raises RequestError if the profile shows that some node has no room for its copies."""
    needed = room_for(each for each in inputs if each.is_local)
    for part in resources.parts:
        if 0 < (size := site.disk_bytes(part.partition)) < needed:
            raise RequestError(
                f"the local inputs take {show_size(needed)}, and a node of "
                f"{part.partition or site.name} has a disk of {show_size(size)}",
                hint="--input in place of --local-input, or another --partition",
            )


def new_local_folder(site: Site) -> str:
    """Returns a path that is the same on every node, which one with a variable in it is not."""
    base = next((each for each in (*site.disk, *site.ramdisk) if "$" not in each), "/tmp")
    return f"{base.rstrip('/')}/launcher-{secrets.token_hex(3)}"


def room_for(inputs: Iterable[Input]) -> int:
    return protocol.room_for(map(msgspec.to_builtins, inputs))


def copying_seconds(inputs: Iterable[Input]) -> int:
    return protocol.copying_seconds(map(msgspec.to_builtins, inputs))
