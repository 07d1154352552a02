"""Tells which of two versions is newer, from the comparison stamps in firmware packages.

A stamp is a number that a PLDM package gives each part, and that grows with each release. Version
text is never parsed, so without stamps the order is unknown.
"""

from collections.abc import Iterable, Mapping
from typing import Literal

from rollout.model.bundle import Image, is_one_of, names

Direction = Literal["up", "down", "unknown"]
# By an image's SHA-256, and then by the pattern in its `expect`.
StampTable = Mapping[str, Mapping[str, int]]


def direction(old: int | None, new: int | None) -> Direction:
    """Return which way a change between two stamps goes. Equal stamps tell nothing."""
    if old is None or new is None or old == new:
        return "unknown"
    return "up" if new > old else "down"


def pattern_for(image: Image, component: str) -> str | None:
    """Return the entry of an image's `expect` for a component, which may itself be a glob."""
    matching = (own for own in image.expect if names(own, component) or names(component, own))
    return component if component in image.expect else next(matching, None)


def expects(image: Image, component: str, version: str | None) -> bool:
    """Return whether this is a version that the image gives the component."""
    pattern = pattern_for(image, component)
    return pattern is not None and is_one_of(version, image.expect[pattern])


class Stamps:
    """Looks up the stamps of the known images."""

    def __init__(self, table: StampTable) -> None:
        self._table = table

    def of(self, image: Image, component: str) -> int | None:
        return self._table.get(image.sha256, {}).get(pattern_for(image, component) or "")

    def of_version(self, images: Iterable[Image], component: str, version: str) -> int | None:
        """Return the stamp that these images give a version, if they agree on one."""
        found = {self.of(i, component) for i in images if expects(i, component, version)} - {None}
        return found.pop() if len(found) == 1 else None
