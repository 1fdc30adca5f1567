"""Looks up what a scheduler has said in one of its tables."""

from __future__ import annotations

import re
from typing import Mapping, TypeVar

T = TypeVar("T")


def first_match(table: Mapping[str, T], text: str) -> T | None:
    """Returns the value of the first pattern that matches a line of `text`.

    The job script gives the same patterns to `grep -E`, so they must suit both.
    """
    matches = (value for pattern, value in table.items() if re.search(pattern, text, re.MULTILINE))
    return next(matches, None)
