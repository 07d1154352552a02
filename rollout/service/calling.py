"""Defines markers for the two ways to call a site, so a type checker knows what a call returns."""

from typing import TypeVar


class Async:
    """Marks a site whose use cases are coroutines."""


class Blocking:
    """Marks a site whose use cases block and return their results."""


Calling = TypeVar("Calling", bound=Async | Blocking)
