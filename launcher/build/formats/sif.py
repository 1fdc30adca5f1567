"""Writes an image as an Apptainer SIF, with no Apptainer and no root."""

from __future__ import annotations

import json
import shlex
import uuid
from pathlib import Path

import msgspec

from launcher.build import toolbox
from launcher.build.artifact import CONTENTS_NAME, Contents
from launcher.build.formats import apptainer, sif_format
from launcher.build.formats.rootfs import ACTIVATION, Image
from launcher.build.formats.sif_format import FIRST_OBJECT, SifObject
from launcher.build.formats.tarball import EPOCH, Entries, Folder, Text, compressing, size_of
from launcher.util.progress import step

# With --nv, Apptainer puts the host's driver here, and the image must add it to the path.
_DRIVER_PATH = (
    'export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"\n'
)


def write_sif(image: Image, output: Path, cache: Path) -> Contents:
    """Writes a squashfs partition and a JSON description, and then the SIF header before them."""
    entries = image.system | image.environment_entries() | _apptainer_files(image)
    mksquashfs = toolbox.installed("tools", cache) / "bin/mksquashfs"
    command: list[str | Path] = [mksquashfs, "-", output]
    command += ["-tar", "-noappend", "-offset", str(FIRST_OBJECT), "-quiet", "-no-progress"]
    # zstd is quicker, but Singularity and Apptainer before 1.4 call such an image corrupted.
    command += ["-comp", "gzip", "-Xcompression-level", "4", "-mem", "256M", "-exit-on-error"]
    command += ["-repro-time", str(EPOCH), "-root-mode", "755", "-all-root", "-no-xattrs"]
    with step("Writing the SIF", size_of(entries)) as advance, compressing(command, output) as tar:
        tar.add_all(entries, advance)

    contents = msgspec.structs.replace(
        image.contents, format="sif", compression="gzip", unpacked_size=tar.unpacked_size
    )
    description = msgspec.json.encode(contents)
    end = output.stat().st_size
    objects = [
        SifObject(sif_format.PARTITION, "", FIRST_OBJECT, end - FIRST_OBJECT),
        SifObject(sif_format.JSON, CONTENTS_NAME, end, len(description)),
    ]
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{end} {description.decode()}")
    with output.open("r+b") as file:
        file.write(sif_format.front_matter(objects, identity))
        file.seek(end)
        file.write(description)
    apptainer.check_sif(output)
    return contents


def _apptainer_files(image: Image) -> Entries:
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in image.variables.items()]
    runscript = f'#!/bin/bash\n. {ACTIVATION}\nexec "${{@:-bash}}"\n'
    return {
        ".singularity.d/libs": Folder(),
        ".singularity.d/labels.json": Text(json.dumps(image.labels, indent=1)),
        ".singularity.d/runscript": Text(runscript, 0o755),
        ".singularity.d/env/10-ray-env.sh": Text("".join(exports), 0o755),
        ".singularity.d/env/99-base.sh": Text(_DRIVER_PATH, 0o755),
    }
