"""Parses the options that name a time in the past."""

from datetime import datetime
from typing import Annotated

import typer

AsOf = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="A past time, in ISO 8601 or as an age (30d). A date means its end, UTC.",
    ),
]


def past_moment(option: str, text: str | None, day_ends: bool = False) -> datetime | None:
    """Parse a time or an age, or return None if the option was not given."""
    from rollout.clock import utc_now
    from rollout.files.times import parse_moment
    from rollout.service.arguments import parsed

    if text is None:
        return None
    return parsed(option, text, lambda given: parse_moment(given, utc_now(), day_ends=day_ends))
