"""Checks the host's libraries for a site's fabric, which libraries.sh has gathered."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Mapping

# NCCL loads these itself, and falls back to TCP if it cannot.
_ENTRY_POINTS = ("lib[nr]ccl-net*.so", "libfabric.so.1", "libibverbs.so.1")
# The framework has loaded the runtime by then, and a node without the driver needs no plugin.
_GPU_LIBRARY = re.compile(r"lib(cuda|cudart|nvidia-ml|amdhip64|hsa-runtime64)\.so")


def problems(library_path: str, env: Mapping[str, str]) -> list[str]:
    """Returns a line for each library in these folders that NCCL would fail to load."""
    folders = map(Path, library_path.split(":"))
    files = [file for folder in folders for name in _ENTRY_POINTS for file in folder.glob(name)]
    found = ((file, _what_is_missing(file, env)) for file in files)
    return [f"the fabric's {file.name} cannot be loaded: {why}" for file, why in found if why]


def _what_is_missing(file: Path, env: Mapping[str, str]) -> str:
    # With this variable the loader lists the libraries and exits, as it does for ldd.
    tracing = {**env, "LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": f"./{file.name}"}
    listing = subprocess.run(
        [sys.executable],
        env=tracing,
        cwd=file.parent,  # LD_PRELOAD cannot hold a path with a space
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ).stdout
    missing = [line for line in os.fsdecode(listing).splitlines() if "not found" in line]
    missing = [line for line in missing if not _GPU_LIBRARY.search(line)]
    return missing[0].replace(f"{sys.executable}: ", "").strip() if missing else ""
