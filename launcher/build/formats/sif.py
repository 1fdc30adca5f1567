"""Writes an image as an Apptainer SIF, with no Apptainer and no root."""

from __future__ import annotations

import json
import re
import shlex
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from launcher.build import toolbox
from launcher.build.artifact import CONTENTS_NAME, Contents
from launcher.build.foreign.facts import DEFAULT_PATH, read_image
from launcher.build.foreign.filesystem import FileSystem
from launcher.build.formats import apptainer, sif_format
from launcher.build.formats.rootfs import ACTIVATION, Image
from launcher.build.formats.sif_format import FIRST_OBJECT, SifObject
from launcher.build.formats.tarball import (
    EPOCH,
    Entries,
    Folder,
    Tarball,
    Text,
    compressing,
    size_of,
)
from launcher.node.constants import KEEP_PYTHONPATH
from launcher.oci.activation import activation
from launcher.oci.image import RunSettings
from launcher.util.progress import step

# With --nv, Apptainer puts the host's driver here, and the image must add it to the path.
_DRIVER_PATH = (
    'export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"\n'
)


# A login shell inside the SIF reads the activation again.
_ONLY_ONCE = '[ -z "$RAY_IMAGE_ACTIVATED" ] || return 0\nexport RAY_IMAGE_ACTIVATED=1\n'
# Apptainer mounts something over each of these, and cannot always create them.
_MOUNT_POINTS: Entries = {
    **dict.fromkeys(("dev", "home", "proc", "root", "sys"), Folder()),
    **dict.fromkeys(("tmp", "var/tmp"), Folder(0o1777)),
    **dict.fromkeys(("etc/hosts", "etc/resolv.conf", "etc/passwd", "etc/group"), Text("")),
}


def write_sif(image: Image, output: Path, cache: Path) -> Contents:
    """Writes an environment on launcher's system layer, or on its base."""
    entries = image.environment_entries()
    if image.base:
        files = read_image(image.base.image)[0]
        files.add(entries | image.system)
        env = tuple(f"{name}={value}" for name, value in image.variables.items())
        settings = RunSettings(env, image.entry_point)
        return write_foreign_sif(files, settings, image.contents, output, cache)

    entries = image.system | entries | _apptainer_files(image.variables, image.labels)
    with step("Writing the SIF", size_of(entries)) as advance:
        times = ["-repro-time", str(EPOCH)]
        fill = partial(Tarball.add_all, entries=entries, advance=advance)
        contents = _write(fill, times, image.contents, output, cache)
    apptainer.check_sif(output, apptainer.CHECK_OWN)
    return contents


def write_foreign_sif(
    files: FileSystem, settings: RunSettings, contents: Contents, output: Path, cache: Path
) -> Contents:
    """Writes the file system of somebody else's image, with its variables and its activation."""
    given = settings.variables.items()
    variables = {name: value for name, value in given if re.fullmatch(r"[A-Za-z_]\w*", name, re.A)}
    variables.setdefault("PATH", DEFAULT_PATH)
    variables.pop("HOME", None)  # the user's own is bound instead
    if "PYTHONPATH" in variables:
        variables[KEEP_PYTHONPATH] = "1"
    once = _ONLY_ONCE + activation(settings)
    defaults = _MOUNT_POINTS | {ACTIVATION[1:]: Text(once)}
    files.add({name: entry for name, entry in defaults.items() if not files.find(name)})
    files.add(_apptainer_files(variables, {}, shell="sh"))
    with step("Writing the SIF", files.size) as advance:
        times = ["-mkfs-time", str(EPOCH), "-root-time", str(EPOCH)]
        written = _write(partial(files.write_to, advance=advance), times, contents, output, cache)
    apptainer.check_sif(output, f". {ACTIVATION}\n{apptainer.CHECK_FOREIGN}")
    return written


def _write(
    fill: Callable[[Tarball], None], times: list[str], contents: Contents, output: Path, cache: Path
) -> Contents:
    """Writes a squashfs partition and a JSON description, and then the SIF header before them."""
    mksquashfs = toolbox.installed("tools", cache) / "bin/mksquashfs"
    command: list[str | Path] = [mksquashfs, "-", output]
    command += ["-tar", "-noappend", "-offset", str(FIRST_OBJECT), "-quiet", "-no-progress"]
    # zstd is quicker, but Singularity and Apptainer before 1.4 call such an image corrupted.
    command += ["-comp", "gzip", "-Xcompression-level", "4", "-mem", "256M", "-exit-on-error"]
    command += [*times, "-root-mode", "755", "-all-root", "-no-xattrs"]
    with compressing(command, output) as tar:
        fill(tar)

    contents = msgspec.structs.replace(
        contents, format="sif", compression="gzip", unpacked_size=tar.unpacked_size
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
    return contents


def _apptainer_files(
    variables: dict[str, str], labels: dict[str, str], shell: str = "bash"
) -> Entries:
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    runscript = f'#!/bin/{shell}\n. {ACTIVATION}\nexec "${{@:-{shell}}}"\n'
    return {
        ".singularity.d/libs": Folder(),
        ".singularity.d/labels.json": Text(json.dumps(labels, indent=1)),
        ".singularity.d/runscript": Text(runscript, 0o755),
        ".singularity.d/env/10-ray-env.sh": Text("".join(exports), 0o755),
        ".singularity.d/env/99-base.sh": Text(_DRIVER_PATH, 0o755),
    }
