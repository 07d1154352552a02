"""Formats small pieces of messages."""

import shlex
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a device's text can't drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count(number: int, noun: str, plural: str | None = None) -> str:
    """Return a number with its noun, such as `1 pod` or `1,200 pods`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[str], most: int = 4) -> str:
    """List the first few names, and say how many were left out."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def command(*words: str) -> str:
    """Return a `rollout` command line, quoted so that it is safe to paste."""
    return shlex.join(("rollout", *words))
