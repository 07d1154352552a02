"""Format text for Temporal's web UI.

The UI renders summaries and details as Markdown, so names and errors must be escaped.
"""

import json
import re

from rollout.model.text import printable

_LONGEST_SUMMARY_BYTES = 350  # the server's limit is 400, with the payload's own header
# Characters. One long error must not fill the page, or swell the workflow's details.
_LONGEST_LINE = 600


def as_code(text: str) -> str:
    """Wrap the text in a code span, where nothing is markup and no address becomes a link."""
    text = printable(text)[:_LONGEST_LINE]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def as_text(text: str) -> str:
    """Return the text unchanged if Markdown would leave it alone, and as a code span otherwise."""
    harmless = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ,;:%()'/.-]*", text)
    linkable = re.search(r"://|www\.", text)
    return text if harmless and not linkable and len(text) <= _LONGEST_LINE else as_code(text)


def summary(text: str) -> str:
    """Escape the text, and shorten it to fit the server's limit on summaries."""
    while len(json.dumps(as_text(text))) > _LONGEST_SUMMARY_BYTES:
        text = text[: -max(len(text) // 10, 4)] + "..."
    return as_text(text)


def bullets(lines: list[str]) -> str:
    """Format the lines as a list, because the web UI renders tables badly."""
    return "\n".join(f"- {as_text(line)}" for line in lines)
