"""`doctor`: finds out what would stop `up` at a site, before anyone waits in its queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api.signatures import takes_options
from launcher.backends.registry import backend_for
from launcher.config.keywords import DoctorOptions
from launcher.diagnostics.checklist import Check, run_checks
from launcher.diagnostics.context import CheckContext
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.submit import plan_cluster
from launcher.lifecycle.trial import trial_cluster

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes_options(DoctorOptions)
def doctor(
    command: Sequence[str] = (),
    *,
    deep: bool = False,
    on_check: Callable[[Check], None] | None = None,
    site: str | Path | None = None,
    **options: Unpack[DoctorOptions],
) -> list[Check]:
    """Checks a site for problems that would stop `up` with the same options.

    Args:
        command: The command that `up` would be given, whose files are then checked too.
        deep: Whether to check the compute nodes too, which submits a short job. If the
            environment has PyTorch, or CuPy and GPUs, it is built, and a second job times an
            all-reduce in it.
        on_check: A function to call with each result as soon as it is known.
        **options: The options of `launcher doctor`, with underscores for dashes.

    Returns:
        The result of every check, in order. A failed check is a result, and raises nothing.

    Raises:
        ConfigError: An option or a setting is not valid.
    """
    request = resolve_request(site, **options)
    request.require_host()
    request.refuse_foreign_options()
    context = CheckContext(request, deep, plan_cluster, trial_cluster)
    checks = backend_for(request).checks(context)
    return run_checks(chain(checks, context.command_checks(command)), on_check)
