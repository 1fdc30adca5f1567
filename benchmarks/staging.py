"""Times each step of staging a tarball by itself, to show how many cores could share the work."""

import argparse
import os
import resource
import subprocess
import tempfile
from pathlib import Path

from bed import print_table, spread

from launcher.build import builder, toolbox
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search
from launcher.staging.batches import batch_settings
from launcher.staging.shell_code import shell_settings
from launcher.util import paths


def cpu_seconds(*argv):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(argv, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def steps_of(artifact, folder):
    """Gives the CPU time of each batch, and that of the relocation which follows them."""
    settings = batch_settings(artifact.manifest)
    prefix = folder / "env"
    prefix.mkdir()
    (folder / "zstd").symlink_to(toolbox.installed("zstd", paths.cache_dir()))
    script = [
        "bash",
        paths.shipped("scripts") / "stage/pieces.sh",
        folder / "node.env",
        folder,
        prefix,
    ]

    def run(batches, files):
        alone = settings | {"batches": batches, "batch_files": files}
        (folder / "node.env").write_bytes(os.fsencode(shell_settings(**alone)))
        return cpu_seconds(*script, artifact.path, artifact.store or "", "1")

    start_up = run([], [])  # a node pays this once
    pairs = zip(settings["batches"], settings["batch_files"], strict=True)
    batches = [run([batch], [file]) - start_up for batch, file in pairs]
    return batches, cpu_seconds(prefix / "bin/python", "-EsS", prefix / "bin/conda-unpack")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", action="append")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    rows = []
    for name in given.env or ["ray-cpu", "ray-cuda"]:
        spec = Search().find(name).spec
        artifact = builder.build_in_pieces(spec, checked_lock(spec), paths.cache_dir(), "pack")
        seen = []
        for _ in range(given.rounds):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                batches, relocation = steps_of(artifact, Path(folder))
            total = sum(batches) + relocation
            seen.append((total, max(batches), relocation, total / max(*batches, relocation)))
        total, longest, relocation, share = zip(*seen, strict=True)
        rows.append(
            (name, len(batches), *map(spread, (total, longest, relocation)), spread(share, 0))
        )
    header = ["tarball", "batches", "CPU, s", "longest batch, s", "conda-unpack, s"]
    print_table([*header, "CPU time over the longest step"], rows)


if __name__ == "__main__":
    main()
