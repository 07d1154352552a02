"""Expands host ranges, such as `r[01-18]` and `n[1-3,7]`.

They expand in the order written, so that the cells of one row pair up. ClusterShell can't be used
here, because it treats a range as a set.
"""

import math
import re
from itertools import product

from rollout.files.limits import MOST_IN_A_RANGE

_SPAN = r"[0-9]+(?:-[0-9]+)?"
# Ansible writes [01:18]. With one colon, that is never an IPv6 address.
_BRACKETS = re.compile(rf"\[({_SPAN}(?:, ?{_SPAN})*|[0-9]+:[0-9]+)\]")
_MOST_DIGITS = 18  # so that the length of a range fits in 64 bits


def size_of(text: str) -> int:
    """Return how many names a range stands for, or raise ValueError if that is too many."""
    size = math.prod(
        sum(len(numbers) for numbers, _ in _spans(inner)) for inner in _BRACKETS.findall(text)
    )
    if size > MOST_IN_A_RANGE:
        raise ValueError(f"{text[:60]} stands for over {MOST_IN_A_RANGE:,} names. Split it.")
    return size


def bytes_of(text: str) -> int:
    """Return the most bytes that a range's names can take up together."""
    parts = _BRACKETS.split(text)
    digits = (
        max(max(width, len(str(numbers[-1]))) for numbers, width in _spans(inner))
        for inner in parts[1::2]
    )
    return size_of(text) * (len("".join(parts[::2]).encode()) + sum(digits))


def expand(text: str) -> list[str]:
    size_of(text)
    choices = [
        [f"{n:0{width}}" for numbers, width in _spans(part) for n in numbers] if i % 2 else [part]
        for i, part in enumerate(_BRACKETS.split(text))
    ]
    return list(map("".join, product(*choices)))


def _spans(inner: str) -> list[tuple[range, int]]:
    spans = []
    for span in inner.replace(":", "-").replace(" ", "").split(","):
        first, _, last = span.partition("-")
        if max(len(first), len(last)) > _MOST_DIGITS:
            raise ValueError(f"a number in [{span[:40]}] has over {_MOST_DIGITS} digits.")
        if int(last or first) < int(first):
            raise ValueError(f"[{span}] runs backwards. Write the lower number first.")
        spans.append((range(int(first), int(last or first) + 1), len(first)))
    return spans
