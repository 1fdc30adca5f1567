"""Makes a user's text safe to show."""

from __future__ import annotations


def printable(text: str) -> str:
    """Writes out as an escape each character that a terminal would act on, or would not show."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )
