"""Parses the values that input files are made of: durations, amounts and names."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from rollout.model.errors import suggest

_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([dhms])\s*")
_FOR_EVER = 36_500 * 86_400.0  # longer would run off the end of the calendar
_LONGEST_NAME = 120  # room for a long host name, but not for a stray paragraph

# Validation context for data from a program, which may carry more than we read.
IGNORE_UNKNOWN_KEYS = {"ignore_unknown_keys": True}


def parse_duration(text: object) -> float:
    """Return the seconds in `90s`, `20m`, `1h30m` or `3d`. Only 0 may go without a unit."""
    written = str(text).strip().lower()
    if written == "0":
        return 0.0
    if not written or _DURATION_PART.sub("", written):
        raise ValueError(f"{text!r} is not a duration. Write it like 90s, 20m, 1h30m or 3d.")
    seconds = sum(float(n) * _UNIT_SECONDS[unit] for n, unit in _DURATION_PART.findall(written))
    return min(seconds, _FOR_EVER)


def format_duration(seconds: float) -> str:
    """Write seconds in the form that `parse_duration` reads, to the millisecond."""
    rest = round(seconds * 1000)
    parts = []
    for unit in "dhm":
        whole, rest = divmod(rest, _UNIT_SECONDS[unit] * 1000)
        if whole:
            parts.append(f"{whole}{unit}")
    if rest or not parts:
        parts.append(f"{rest / 1000:g}s")
    return "".join(parts)


Duration = Annotated[
    float,
    PlainValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "string", "pattern": rf"^(0|({_NUMBER} *[dhmsDHMS] *)+)$"},
                {"const": 0},
            ]
        }
    ),
]


@dataclass(frozen=True)
class CountOrShare:
    """Holds a count such as `8`, or a share such as `10%`.

    A share is exact: 7% of 100 is 7, where floats would round up to 8.
    """

    value: Fraction
    is_share: bool

    @classmethod
    def parse(cls, text: object) -> "CountOrShare":
        written = str(text).strip()
        if re.fullmatch(r"[0-9]{1,9}", written):
            return cls(Fraction(written), is_share=False)
        share = re.fullmatch(rf"({_NUMBER})\s*%", written)
        if share and Fraction(share[1]) <= 100:
            return cls(Fraction(share[1]) / 100, is_share=True)
        raise ValueError(f"{text!r} is neither a count, like 8, nor a share up to 100%, like 10%.")

    def of(self, total: int) -> int:
        """Return the count, or the share of `total` rounded up."""
        scaled = self.value.numerator * (total if self.is_share else 1)
        return -(-scaled // self.value.denominator)

    def __str__(self) -> str:
        if not self.is_share:
            return str(self.value)
        return f"{float(self.value * 100):.9f}".rstrip("0").rstrip(".") + "%"


def _above_zero(amount: CountOrShare) -> CountOrShare:
    if not amount.value:
        raise ValueError(f"{amount} would let nothing happen. Use at least 1, or a share over 0%.")
    return amount


Amount = Annotated[
    CountOrShare,
    PlainValidator(CountOrShare.parse),
    PlainSerializer(str),
    WithJsonSchema(
        {"type": ["integer", "string"], "minimum": 0, "pattern": rf"^([0-9]+|{_NUMBER} *%)$"}
    ),
]
PositiveAmount = Annotated[Amount, AfterValidator(_above_zero)]


def check_name(name: str) -> str:
    if not name:
        raise ValueError("it is empty. Give it a name.")
    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise ValueError(
            f"{name[:40]!r} can't be a name. Use up to {_LONGEST_NAME} printable characters."
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]


def listed(value: object) -> object:
    """Wrap a single value in a list, for keys that take one value or several."""
    return [value] if isinstance(value, str | dict) else value


OneOrMore = Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)]


def refuse_repeats(names: Iterable[str], what: str) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"the {what} {name!r} is listed {times} times. List it once.")


def written(default: object) -> Any:
    """Declare a field's default in the form that a file would write it, such as `2h`."""
    return Field(default=default)


class FileModel(BaseModel):
    """Validates a mapping in a user's file, and suggests the nearest key for an unknown one."""

    model_config = ConfigDict(validate_default=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        if info.context != IGNORE_UNKNOWN_KEYS:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    raise PydanticCustomError(
                        "unknown_key",
                        "unknown key. {hint}",
                        {"key": key, "hint": suggest(str(key), known)},
                    )
        # A section whose lines are all commented out is null, and means its defaults.
        return {key: value for key, value in data.items() if value is not None}
