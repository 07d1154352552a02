"""Cuts a long list into pages."""

import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from cachetools import TTLCache

from rollout.model.errors import Invalid

_MOST_KEPT = 500_000  # items in all; a million GPUs are 382,000 devices
_KEPT_FOR = 300  # seconds


class Pager:
    """Keeps a list while its pages are fetched, so that they agree and it is read only once."""

    def __init__(self) -> None:
        self._lists: TTLCache[object, list[Any]] = TTLCache(_MOST_KEPT, _KEPT_FOR, getsizeof=len)

    async def page(
        self, asked: str, cursor: str | None, size: int, read: Callable[[], Awaitable[list[Any]]]
    ) -> tuple[list[Any], str | None]:
        """Return a page, and the cursor of the next. `asked` says who asked, and for what."""
        parts = re.fullmatch(r"([0-9a-f]+)\.([0-9]{1,9})", cursor or f"{secrets.token_hex(6)}.0")
        if parts is None:
            raise Invalid("cursor: it is not one of ours. Give the last reply's `next`.")
        key, start = (asked, parts[1]), int(parts[2])
        items = self._lists.get(key) or await read()
        if start + size >= len(items):
            self._lists.pop(key, None)
            return items[start:], None
        if len(items) <= _MOST_KEPT:
            self._lists[key] = items
        return items[start : start + size], f"{parts[1]}.{start + size}"
