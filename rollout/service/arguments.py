"""Checks and describes the arguments that callers give."""

import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

from pydantic import ValidationError

from rollout.files.yaml_file import explain
from rollout.model.errors import InputError, Invalid

T = TypeVar("T")
Method = Callable[..., Coroutine[Any, Any, Any]]

_EARLIEST, _LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


def parsed(name: str, given: str, parse: Callable[[str], T]) -> T:
    """Parse an argument, or raise Invalid with its name and what is wrong."""
    try:
        return parse(given)
    except ValidationError as error:
        raise Invalid(f"{name}: {explain(error.errors()[0])[1]}") from None
    except (ValueError, InputError) as error:
        raise Invalid(f"{name}: {error}") from None


def require_time_zones(**moments: datetime | None) -> None:
    for name, moment in moments.items():
        if moment and moment.utcoffset() is None:
            raise Invalid(f"{name}: {moment} has no time zone. Give it one, such as UTC (+00:00).")
        if moment and not _EARLIEST <= moment <= _LATEST:
            raise Invalid(f"{name}: {moment} is off the calendar in UTC. Check its year.")


def bound_arguments(
    method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument of a call by name, including those left at their defaults."""
    bound = inspect.signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def subject_of(method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Say what a call was about, for the log: its first argument, and its selectors."""
    given = inspect.signature(method).bind_partial(*args, **kwargs).arguments
    first = given.get(next(iter(inspect.signature(method).parameters), ""))
    parts = [first.bundle, first.select] if hasattr(first, "select") and first else [first]
    parts += [] if first is given.get("select") else [given.get("select")]
    words = [w for p in parts if p for w in (p if isinstance(p, list | tuple) else [p])]
    return " ".join(word for word in words if isinstance(word, str))
