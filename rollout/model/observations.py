"""Defines what is read from a device and then stored in the inventory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rollout.model.bundle import Image
from rollout.model.device import Hardware, Source
from rollout.model.discovery import Discovery


@dataclass(frozen=True)
class Observation:
    """Holds what a device reported at one moment."""

    device: str
    hardware: Hardware
    versions: Mapping[str, str | None]
    sources: Collection[Source] = (Source.REDFISH,)  # those that were read
    pins: Mapping[str, str] = field(default_factory=dict)
    activated: Sequence[Image] = ()  # what we put on it since it was last seen
    discovery: Discovery | None = None
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # ids, by stable name

    def is_covered(self, component: str, image: Image) -> bool:
        """Return whether the image sets this component's version, under any of its names."""
        ids = set(self.aliases.get(component, [component]))
        others = [name for name, of in self.aliases.items() if not ids.isdisjoint(of)]
        return any(map(image.covers, [component, *ids, *others]))


@dataclass(frozen=True)
class CommandResult:
    """Holds the outcome of a hook or a health command."""

    name: str
    device: str | None  # None: it was for the whole pod
    failure: str | None
    output: str
