"""The web UI renders summaries and details as Markdown, and names and errors must stay text."""

import json
import re

from rollout.model.text import printable

_LONGEST_SUMMARY_BYTES = 350  # the server's limit is 400, with the payload's own header
_LONGEST_LINE = 600


def as_code(text: str) -> str:
    """Inside a code span nothing is markup, and no address becomes a link."""
    text = printable(text)[:_LONGEST_LINE]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def as_text(text: str) -> str:
    """Plain where it is harmless, and a code span otherwise."""
    harmless = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ,;:%()'/.-]*", text)
    linkable = re.search(r"://|www\.", text)
    return text if harmless and not linkable and len(text) <= _LONGEST_LINE else as_code(text)


def summary(text: str) -> str:
    while len(json.dumps(as_text(text))) > _LONGEST_SUMMARY_BYTES:
        text = text[: -max(len(text) // 10, 4)] + "..."
    return as_text(text)


def bullets(lines: list[str]) -> str:
    """Tables render badly there; lists don't."""
    return "\n".join(f"- {as_text(line)}" for line in lines)
