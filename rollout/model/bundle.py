"""A named, immutable set of firmware images, and the versions that devices report on it."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator, Field

from rollout.model.platform import Kind, Platform
from rollout.model.values import FileModel, Name, only_default


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


OneOrMore = Annotated[list[Name], BeforeValidator(_listed), Field(min_length=1)]


def is_one_of(version: str | None, spellings: Iterable[str]) -> bool:
    """Versions are opaque: equal but for case and padding, never ordered or parsed."""
    if not version:
        return False
    return version.strip().casefold() in {s.casefold() for s in spellings}


class Image(FileModel):
    file: Annotated[str, Field(min_length=1)]
    sha256: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{64})?$")] = ""
    platforms: OneOrMore
    kind: Kind
    target: Name
    expect: Annotated[dict[Name, OneOrMore], Field(min_length=1)]
    activation: Annotated[str, only_default("power_cycle")] = "power_cycle"
    match: Annotated[dict[str, str] | None, only_default(None)] = None

    @property
    def key(self) -> str:
        return f"{self.target}:{self.sha256[:12]}"

    def covers(self, component: str) -> bool:
        return any(fnmatchcase(component, pattern) for pattern in self.expect)

    def off_target(self, versions: Mapping[str, str | None]) -> dict[str, list[str]]:
        """Components that don't report what is expected, each with its accepted spellings.

        A pattern that matches no component is off target too: missing is not fine.
        """
        wrong = {}
        for pattern, spellings in self.expect.items():
            matched = [name for name in versions if fnmatchcase(name, pattern)]
            for name in matched or [pattern]:
                if not is_one_of(versions.get(name), spellings):
                    wrong[name] = spellings
        return wrong


class Bundle(FileModel):
    name: Name
    rollback_to: Name | None = None
    extends: Annotated[Name | None, only_default(None)] = None
    images: Annotated[list[Image], Field(min_length=1)]

    @property
    def platforms(self) -> set[str]:
        return {name for image in self.images for name in image.platforms}

    def images_for(self, platform: Platform, kind: Kind) -> list[Image]:
        """A device's images, in the order of the profile's targets."""
        dialect = platform.dialect(kind)
        return [
            image
            for target in (dialect.targets if dialect else ())
            for image in self.images
            if image.kind is kind and image.target == target and platform.name in image.platforms
        ]
