"""Defines the terms on which a job may be moved, as its owner or an operator writes them."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from rollout.model.values import Duration, Name

OPT_IN = "rollout:movable"
_SIGNALS = "HUP|INT|QUIT|ABRT|ALRM|TERM|USR1|USR2|URG|XCPU|10|12|15"
# Seconds that a job has to save, where a rule or its owner allows a move and names no time.
DEFAULT_WAIT = 600.0

# Slurm's alone. As with `sbatch --signal`, B: is for the batch script and not its steps.
Signal = Annotated[str, Field(pattern=rf"^(?i:none|(B:)?(SIG)?({_SIGNALS}))$")]


class Terms(BaseModel):
    group: Name | None = None
    min_replicas: PositiveInt | None = None
    restart: Duration = Field(default=600.0)
    signal: Signal | None = None  # by default, the job's own `--signal`, or else TERM
    wait: Duration | None = None  # for its checkpoint; by default, until it says that it is done

    @classmethod
    def of(cls, words: Mapping[str, str]) -> "Terms":
        """Parse terms from `key=value` pairs, or raise a ValueError that names the bad pair."""
        try:
            return cls.model_validate(words)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            raise ValueError(f"{key}={words[key][:40]!r} can't be understood") from None


def words_of(text: str) -> dict[str, str]:
    """Return the `key=value` pairs in a job's comment, ignoring any other text in it."""
    pairs = (word.partition("=") for word in re.split(r"[\s,;]+", text))
    return {key: value for key, equals, value in pairs if equals}
