"""Works out how one device gets from the versions that it runs to a release.

The path says which fixes the device keeps, which stepping stones it needs, which way each component
moves, and what stands in the way. `plan` and the check phase both use it, so they can't disagree.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rollout.model.bundle import Activation, Bundle, Image, is_one_of
from rollout.model.device import Hardware
from rollout.model.discovery import Discovery
from rollout.model.platform import Kind, Platform
from rollout.model.progress import Stone
from rollout.model.release import Catalogue, Release
from rollout.model.stamps import Direction, direction, expects, pattern_for
from rollout.model.text import some

Versions = Mapping[str, str | None]
# The security version that devices have shown, by component and then by firmware version.
SecurityVersions = Mapping[str, Mapping[str, int]]

_NOTHING_DISCOVERED = Discovery(said={})


@dataclass(frozen=True)
class Change:
    """Says how one component's version changes."""

    component: str
    old: str | None  # None: it has not been read, or the device doesn't list it
    new: str
    direction: Direction


@dataclass(frozen=True)
class Start:
    """Describes a device as it is before an upgrade."""

    platform: Platform
    kind: Kind
    hardware: Hardware | None
    versions: Versions
    discovery: Discovery | None


def stone_images(
    known: Catalogue, stone: Stone, platform: Platform, kind: Kind, hardware: Hardware | None
) -> list[Image]:
    """Return the images that a device takes from a stepping stone."""
    every = known.release([stone.bundle]).images_for(platform, kind, hardware)
    parts = (image.without(stone.images[image.key]) for image in every if image.key in stone.images)
    return list(filter(None, parts))


@dataclass(eq=False)
class UpgradePath:
    """Holds one device's way to a release. Each answer is worked out when it is first asked for."""

    known: Catalogue
    asked: Release
    start: Start
    security: SecurityVersions = field(default_factory=dict)

    @cached_property
    def hardware(self) -> Hardware | None:
        """Return the hardware to choose images by.

        Hardware that no image fits is compared with all of them, so that it never looks up to date.
        """
        start = self.start
        is_unfit = start.hardware and self.asked.mismatch(
            start.platform, start.kind, start.hardware
        )
        return None if is_unfit else start.hardware

    @cached_property
    def kept_fixes(self) -> list[str]:
        """Return the keys of the fix images that the device runs, and the release would undo."""
        return [
            image.key
            for fix in self._usable_fixes
            if fix not in self.asked.bundles
            for image in self._images_of(Release([fix]))
            if self._runs_fix(image) and self.known.outlasts(fix, image, self.asked)
        ]

    @cached_property
    def release(self) -> Release:
        """Return the release that was asked for, with the device's own fixes on top."""
        return self.known.with_fixes(self.asked, self.kept_fixes)

    @property
    def fixes(self) -> list[str]:
        """Return the fixes that the device ends with."""
        bundles = (self.known.bundle_of(image, self.release) for image in self._images)
        return [name for name in bundles if self.known.bundles[name].is_fix]

    @property
    def stones(self) -> list[Stone]:
        """Return the stepping stones that the device needs, in order."""
        return self._walk[0]

    @cached_property
    def steps(self) -> list[list[Image]]:
        """Return the images to write: a list for each stepping stone, and last the release's."""
        start = self.start
        steps = [
            stone_images(self.known, stone, start.platform, start.kind, self.hardware)
            for stone in self.stones
        ]
        return [*steps, [image for image in self._images if image.off_target(self._walk[1])]]

    @property
    def needed(self) -> list[Image]:
        return [image for step in self.steps for image in step]

    @cached_property
    def changes(self) -> list[Change]:
        """Return each component's change, from what it runs now to what it ends with."""
        return [self._change(name, image) for name, image in self._last_written.items()]

    @property
    def goes_down(self) -> bool:
        return any(change.direction == "down" for change in self.changes)

    @property
    def only_goes_up(self) -> bool:
        return all(change.direction == "up" for change in self.changes)

    @cached_property
    def downgrade(self) -> str | None:
        """Describe a downgrade that an operator must allow, or return None if there is none."""
        down = [change for change in self.changes if change.direction == "down"]
        for change in down:
            if fix := self._fix_undone_by(change):
                return f"{_going_back(change)}, which undoes the fix {fix}"
        if down and not self.start.platform.allows_downgrades(self.start.kind):
            return f"{_going_back(down[0])}, which the device refuses unless it is forced"
        return None

    @cached_property
    def obstacle(self) -> str | None:
        """Return why the device can't take this path at all, or None."""
        for stone, images in zip(self.stones, self.steps, strict=False):
            parts = self.known.release([stone.bundle]).bundles
            if banned := [each.name for each in parts if each.name in self.known.banned]:
                return f"it must run {stone.bundle} first, and {some(banned)} is banned"
            cycles = any(image.activation is Activation.POWER_CYCLE for image in images)
            if cycles and self.asked.keeps_power:
                return (
                    f"it must run {stone.bundle} first, which needs a power cycle. "
                    "Roll that out, and then this"
                )
        return self.below_floor(self._last_written)

    def below_floor(self, components: Iterable[str]) -> str | None:
        """Describe one of these components that the release would take below its security floor."""
        for name in components:
            floor, levels = self._floor(name)
            for version, level in levels.items():
                if level < floor:
                    return (
                        f"{name} takes nothing below security version {floor}, "
                        f"and {version} has {level}"
                    )
        return None

    @property
    def may_meet_floor(self) -> bool:
        """Return whether a component with a floor goes down to an unknown security version."""
        floors = (self._floor(c.component) for c in self.changes if c.direction == "down")
        return any(floor and not levels for floor, levels in floors)

    def _floor(self, component: str) -> tuple[int, dict[str, int]]:
        """Return a component's floor, and the security versions seen of what it is to run."""
        found, image = self._found, self._image_for(component)
        own_id = found.aliases.get(component, component)
        shown = {**self.security.get(own_id, {}), **found.security_versions.get(own_id, {})}
        levels = {v: level for v, level in shown.items() if image and expects(image, component, v)}
        return found.floors.get(own_id, 0), levels

    @property
    def _found(self) -> Discovery:
        return self.start.discovery or _NOTHING_DISCOVERED

    @cached_property
    def _images(self) -> list[Image]:
        return self._images_of(self.release)

    def _images_of(self, release: Release) -> list[Image]:
        return release.images_for(self.start.platform, self.start.kind, self.hardware)

    def _image_for(self, component: str) -> Image | None:
        return next((image for image in self._images if image.covers(component)), None)

    def _own_images(self, bundles: Iterable[Bundle]) -> list[Image]:
        return [image for bundle in bundles for image in self._images_of(Release([bundle]))]

    @cached_property
    def _usable_fixes(self) -> list[Bundle]:
        return [fix for fix in self.known.fixes if fix.name not in self.known.banned]

    @cached_property
    def _ordinary_images(self) -> list[Image]:
        return self._own_images(b for b in self.known.bundles.values() if not b.is_fix)

    def _runs_fix(self, fix: Image) -> bool:
        """Return whether the device runs a fix itself, and not a later bundle that it accepts."""
        versions = self.start.versions
        return not fix.off_target(versions) and not any(
            expects(other, name, version)
            for name, version in versions.items()
            if fix.covers(name) and not is_one_of(version, _spellings(fix, name)[:1])
            for other in self._ordinary_images
        )

    def _fix_undone_by(self, change: Change) -> str | None:
        name = change.component
        old, new = self._stamp(name, change.old), self._new_stamp(name)
        for fix in self._usable_fixes:
            stamps = (self.known.stamps.of(image, name) for image in self._own_images([fix]))
            if any(s is not None and (new or 0) < s <= (old or 0) for s in stamps):
                return fix.name
        return None

    def _stamp(self, component: str, version: str | None) -> int | None:
        """Return the stamp of a version: from a package that carries it, or else from the device.

        Fixes come second, because they also list the later versions that they accept.
        """
        if not version:
            return None
        of_version = self.known.stamps.of_version
        stamps = (
            of_version(self._ordinary_images, component, version),
            self._found.stamps.get(component, {}).get(version),
            of_version(self._own_images(self.known.fixes), component, version),
        )
        return next((stamp for stamp in stamps if stamp is not None), None)

    def _new_stamp(self, component: str) -> int | None:
        return self.known.stamps.of(self._last_written[component], component)

    def _direction(self, component: str, version: str | None, image: Image) -> Direction:
        return direction(self._stamp(component, version), self.known.stamps.of(image, component))

    def _change(self, component: str, image: Image) -> Change:
        old = self.start.versions.get(component) or None
        new = _spellings(image, component)[0]
        return Change(component, old, new, self._direction(component, old, image))

    @cached_property
    def _last_written(self) -> dict[str, Image]:
        """Return the components that change, each with the image that it ends on."""
        return {name: i for i in self.needed for name in i.off_target(self.start.versions)}

    @cached_property
    def _walk(self) -> tuple[list[Stone], Versions]:
        """Return the stones that the device needs, and the versions that it has after them."""
        stones, versions = [], dict(self.start.versions)
        for name in self.known.stones(self.release):
            stone = Stone(bundle=name, images={})
            for image in self._images_of(self.known.release([name])):
                wrong = image.off_target(versions)
                past = list(self._past(name, image, wrong, versions))
                if len(past) < len(wrong):
                    stone.images[image.key] = past
                    versions |= {part: to[0] for part, to in wrong.items() if part not in past}
            stones += [stone] if stone.images else []
        return stones, versions

    def _past(
        self, stone: str, image: Image, components: Iterable[str], versions: Versions
    ) -> Iterator[str]:
        """Yield those of the components that are beyond a stepping stone already.

        Where stamps don't tell, that means on the release, or on a bundle that follows the stone.
        """
        later = (b for b in self.known.bundles.values() if self.known.follows(b, stone))
        beyond: Sequence[Image] = [*self._images, *self._own_images(later)]
        for name in components:
            way = self._direction(name, versions.get(name), image)
            is_beyond = any(expects(other, name, versions.get(name)) for other in beyond)
            if way == "down" or (way == "unknown" and is_beyond):
                yield name


def _spellings(image: Image, component: str) -> list[str]:
    return image.expect[pattern_for(image, component) or ""]


def _going_back(change: Change) -> str:
    return f"{change.component} would go back from {change.old} to {change.new}"
