"""Checks the arguments that callers give as text or as times."""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from pydantic import ValidationError

from rollout.files.yaml_file import explain
from rollout.model.errors import InputError, Invalid

T = TypeVar("T")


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
            raise Invalid(f"{name}: {moment} has no time zone. Give it one, such as datetime.UTC.")
