"""Makes a user's text safe to show, and a list short enough to."""

from __future__ import annotations

_NAMES_SHOWN = 6


def printable(text: str) -> str:
    """Writes out as an escape each character that a terminal would act on, or would not show."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def shortened(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    others = len(names) - _NAMES_SHOWN
    return f"{shown} and {others} more" if others > 0 else shown
