"""`doctor`: finds out what would stop `up` at a site, before anyone waits in its queue."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api.signatures import takes_options
from launcher.config.keywords import DoctorOptions
from launcher.diagnostics.checklist import Check, Checklist
from launcher.lifecycle.request import resolve_request

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes_options(DoctorOptions)
def doctor(
    *,
    deep: bool = False,
    on_check: Callable[[Check], None] | None = None,
    site: str | Path | None = None,
    **options: Unpack[DoctorOptions],
) -> list[Check]:
    """Checks a site for problems that would stop `up` with the same options.

    Args:
        deep: Whether to check the compute nodes too, which submits a short job.
        on_check: A function to call with each result as soon as it is known.
        **options: The options of `launcher doctor`, with underscores for dashes.

    Returns:
        The result of every check, in order. A failed check is a result, and raises nothing.

    Raises:
        ConfigError: An option or a setting is not valid.
    """
    request = resolve_request(site, **options)
    request.require_host()
    if request.site.backend == "kuberay":
        from launcher.backends.kuberay.checks.namespace import examine
    else:
        from launcher.backends.batch.checks import examine

    checklist = Checklist(on_check)
    examine(request, deep, checklist)
    return checklist.checks
