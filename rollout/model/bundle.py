"""Defines a bundle: a named, immutable set of firmware images, and the versions to expect."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated

from pydantic import Field, PrivateAttr

from rollout.model.device import Hardware, Source, prefix_of, source_of
from rollout.model.platform import Kind, Platform
from rollout.model.values import FileModel, Name, OneOrMore


class Activation(StrEnum):
    POWER_CYCLE = "power_cycle"
    CONTROLLER_RESET = "controller_reset"


def is_one_of(version: str | None, spellings: Iterable[str]) -> bool:
    """Return whether a version is one of these spellings, ignoring case and padding.

    Versions are opaque, so they are never parsed or ordered.
    """
    if not version:
        return False
    return version.strip().casefold() in {s.casefold() for s in spellings}


@lru_cache(maxsize=2**14)
def names(pattern: str, component: str) -> bool:
    """Return whether a glob matches a component id.

    A glob stays within its prefix, so `*` matches neither `nvos:image` nor `manager:BMC_0`.
    """
    is_named = component == pattern or fnmatchcase(component, pattern)
    return is_named and prefix_of(component) == prefix_of(pattern)


class Match(FileModel):
    """Limits an image to certain hardware. Each value is a glob, and case is ignored."""

    manufacturer: Name = "*"
    part_number: Name = "*"

    def fits(self, hardware: Hardware) -> bool:
        pairs = (hardware.manufacturer, self.manufacturer), (hardware.part_number, self.part_number)
        return all(fnmatchcase((has or "").casefold(), glob.casefold()) for has, glob in pairs)


class Image(FileModel):
    """Describes one firmware file, where it goes, and the versions that devices then report."""

    file: Annotated[str, Field(min_length=1)]
    sha256: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{64})?$")] = ""
    platforms: OneOrMore
    kind: Kind
    target: Name
    expect: Annotated[dict[Name, OneOrMore], Field(min_length=1)]
    activation: Activation = Activation.POWER_CYCLE
    match: Match | None = None
    _overridden: tuple[str, ...] = PrivateAttr(default=())

    @property
    def key(self) -> str:
        return f"{self.target}:{self.sha256[:12]}"

    @property
    def sources(self) -> set[Source]:
        return set(map(source_of, self.expect))

    @property
    def is_partly_overridden(self) -> bool:
        return bool(self._overridden)

    def without(self, patterns: Iterable[str]) -> "Image | None":
        """Return this image without the components that match `patterns`, or None if empty."""
        taken = [p for p in patterns if any(names(p, own) or names(own, p) for own in self.expect)]
        expect = {own: v for own, v in self.expect.items() if not any(names(p, own) for p in taken)}
        if not expect:
            return None
        rest = self.model_copy(update={"expect": expect})
        rest._overridden = (*self._overridden, *taken)
        return rest

    def covers(self, component: str) -> bool:
        """Return whether this image sets the component's version."""
        expected = any(names(pattern, component) for pattern in self.expect)
        return expected and not any(names(pattern, component) for pattern in self._overridden)

    def off_target(self, versions: Mapping[str, str | None]) -> dict[str, list[str]]:
        """Return the components with the wrong version, each with its accepted spellings.

        A pattern that matches no component is off target too.
        """
        expect = self.expect
        return {
            name: expect[pattern]
            for pattern, name in _matches(tuple(expect), self._overridden, tuple(versions))
            if not is_one_of(versions.get(name), expect[pattern])
        }


@lru_cache(maxsize=1024)
def _matches(
    patterns: tuple[str, ...], overridden: tuple[str, ...], components: tuple[str, ...]
) -> list[tuple[str, str]]:
    """Pair each pattern with its components, or with itself if it matches none."""
    pairs = []
    for pattern in patterns:
        matched = [name for name in components if names(pattern, name)]
        own = [name for name in matched if not any(names(other, name) for other in overridden)]
        pairs += [(pattern, name) for name in (own if matched else [pattern])]
    return pairs


class Bundle(FileModel):
    """Names a set of firmware images that are rolled out together."""

    name: Name
    rollback_to: Name | None = None
    extends: Name | None = None
    requires: Name | None = None  # a stepping stone: the bundle that a pod must run first
    order: dict[Kind, list[Name]] = Field(default_factory=dict)
    images: Annotated[list[Image], Field(min_length=1)]

    @property
    def platforms(self) -> set[str]:
        return {name for image in self.images for name in image.platforms}

    @property
    def references(self) -> dict[str, str | None]:
        """Return the other bundles that its manifest names, by key."""
        return {"rollback_to": self.rollback_to, "extends": self.extends, "requires": self.requires}

    @property
    def needs_no_power_cycle(self) -> bool:
        return all(image.activation is Activation.CONTROLLER_RESET for image in self.images)

    @property
    def is_fix(self) -> bool:
        """Return whether this is a fix: it extends a bundle, and needs no power cycle.

        A fix goes on top of whatever a pod runs, and doesn't install the bundle that it extends.
        """
        return self.extends is not None and self.needs_no_power_cycle

    def images_for(self, platform: Platform, kind: Kind) -> list[Image]:
        return [i for i in self.images if i.kind is kind and platform.name in i.platforms]
