"""The errors that a user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_CHOICES_LISTED = 12


class InputError(Exception):
    """Bad input or usage. The message names the place and the mend, and nothing was changed."""


class FailedError(Exception):
    """The command began, and then could not go on. The message says what to do."""


class UnsupportedError(Exception):
    """A device lacks something that an upgrade needs. The message names what it offers instead."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when they are few."""
    known = {choice.lower(): str(choice) for choice in choices}
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {known[nearest[0]]!r}?"
    if not known:
        return "There are none."
    names = sorted(known.values())
    more = ", ..." if len(names) > _MOST_CHOICES_LISTED else "."
    return f"Choose from: {', '.join(names[:_MOST_CHOICES_LISTED])}{more}"
