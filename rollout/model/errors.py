"""The errors that a user can fix. Each message names the place and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_CHOICES_LISTED = 12


class InputError(Exception):
    """The request was refused, and nothing was changed. The service raises a subclass."""


class Invalid(InputError):
    """An argument, a file or a setting is wrong."""


class NotFound(InputError):
    """Nothing has the name or id that was given."""


class Conflict(InputError):
    """The request is well formed, but the present state of things doesn't allow it."""


class Forbidden(InputError):
    """The caller's role doesn't allow it."""


class Unauthenticated(Forbidden):
    """The token is missing, unknown, expired or revoked."""


class Unavailable(InputError):
    """The database, Temporal, the scheduler or a device can't be reached."""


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
