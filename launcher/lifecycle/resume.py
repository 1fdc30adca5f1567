"""Gives a new run a copy of an earlier one's results, for `rerun --resume`."""

from __future__ import annotations

import tarfile
import tempfile
from pathlib import Path

from launcher.errors import ClusterError
from launcher.hosts import transfer
from launcher.lifecycle.result_sources import open_source
from launcher.node.protocol.pod_results import GATHERED, HEAD, OUTPUT, RAY_RESULTS, WORKDIR
from launcher.state.store import ClusterStore
from launcher.util import paths
from launcher.util.pieces import Span
from launcher.util.progress import step

_UNPACK = 'tar -xf "$1" --no-same-owner --warning=no-timestamp -C "${1%/*}"; rm "$1"'


def copy_results(old: ClusterStore, new: ClusterStore) -> None:
    """`new` has yet to be submitted."""
    title = f"the results of {old.plan.name}/{old.run_number}"
    if not old.site_root:
        _copy_through_this_machine(old, new, title)
        return
    with step(f"Copying {title}"):
        script = paths.shell_code("site/resume.sh")
        old.site_root.host.check_output(script, old.folder, new.folder)


def _copy_through_this_machine(old: ClusterStore, new: ClusterStore, title: str) -> None:
    """No pod may be able to mount both volumes. The new head restores what a lost one would."""
    with tempfile.TemporaryDirectory(prefix="launcher-resume-") as work:
        folder = Path(work, "results")
        with open_source(old, folder) as source:
            files = source.all_files()
            with step(f"Fetching {title}", sum(each.size for each in files)) as advance:
                failures = source.fetch(files, advance)
            problems = source.problems + [f"{f.source} {why}" for f, why in failures.items()]
        if problems:
            raise ClusterError(f"{title} could not all be read", detail="\n".join(problems[:10]))
        archive = Path(work, "results.tar")
        with tarfile.open(archive, "w") as tar:
            for file in files:
                name = file.target.relative_to(folder)
                top = Path(GATHERED, HEAD) if name.parts[0] in (WORKDIR, RAY_RESULTS) else OUTPUT
                tar.add(file.target, str(top / name))
                file.target.unlink()
        with new.open_input_root() as shell:
            upload = new.output.with_name(".resume.upload")
            transfer.put(shell, [Span.whole(archive)], upload, title)
            shell.check_output(_UNPACK, upload)
