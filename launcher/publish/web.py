"""What every transfer over HTTP shares."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import requests

from launcher.tools import without_credentials

T = TypeVar("T")
TIMEOUT = (20, 300)
_PAUSES = (0.5, 2, 5)


def with_retries(action: Callable[..., T], *arguments: Any) -> T:
    for pause in _PAUSES:
        try:
            return action(*arguments)
        except requests.exceptions.SSLError:
            raise
        except requests.RequestException:
            time.sleep(pause)
    return action(*arguments)


def cause_of(error: BaseException) -> str:
    """The innermost cause, such as `Connection refused`; requests wraps it three deep."""
    while (inner := error.__cause__ or error.__context__) and str(inner):
        error = inner
    return without_credentials(str(error))
