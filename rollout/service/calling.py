"""The two ways to call a site. They are markers that tell a type checker what a call returns."""

from typing import TypeVar


class Async:
    """Each use case is a coroutine."""


class Blocking:
    """Each use case returns its result."""


Calling = TypeVar("Calling", bound=Async | Blocking)
