"""What a backend can do. Code outside `backends/` asks this, and never which backend it has."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.sites import Site

ShellValue = str | int | Path | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    # A scheduler queues each job and enforces its walltime. Otherwise the head enforces it.
    queued: bool = False
    # Every node is a set of processes on this machine.
    one_host: bool = False
    # The nodes and the login node share the site's folder. Otherwise there is no login node.
    shared_files: bool = True
    # The formats of artifact that the nodes can run.
    formats: tuple[str, ...] = ("pack", "sif")
    # Those of config.options.BACKEND_OPTIONS and PER_SITE_OPTIONS that are its own.
    options: frozenset[str] = frozenset()
    # A cluster's name may not begin with a digit.
    names_start_with_letter: bool = False
    # The program whose presence shows that a machine is one of the site's login nodes.
    submit_program: str = ""
    # The file of bash functions that a running job calls; see scripts/schedulers/hooks.sh.
    hooks: Path | None = None
    # Gives the shell variables that those functions need at a site.
    hook_settings: Callable[[Site], Mapping[str, ShellValue]] = lambda site: {}
    # The variable in which an ssh to a compute node has to name the user's job there.
    ssh_job_variable: str = ""
    # The variable in which the scheduler gives a job its end, in seconds since 1970.
    end_time_variable: str = ""
    # A pattern for the variables that describe launcher's own fan-out, such as a node's rank.
    step_variables: str = ""
    # The variables that programs need to do without those. Any other setting of one overrides it.
    default_variables: Mapping[str, str] = field(default_factory=dict)
