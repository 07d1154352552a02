"""Works out what a pod should run, when bundles extend one another or cover only some targets.

A pod's *layers* are the bundles that it has been given, oldest first. A later bundle replaces the
earlier ones target by target, or component by component where it extends one. A fix also outlasts
every bundle that is not known to be newer, so that no rollout undoes it by accident.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from rollout.model.bundle import Bundle, Image, is_one_of
from rollout.model.device import Hardware
from rollout.model.platform import Kind, Platform
from rollout.model.stamps import Stamps, StampTable, direction, pattern_for


@dataclass(frozen=True)
class Release:
    """Stacks bundles, oldest first, into the one set of images that a pod should run."""

    bundles: Sequence[Bundle]

    @property
    def images(self) -> list[Image]:
        return [image for bundle in self.bundles for image in bundle.images]

    @property
    def keeps_power(self) -> bool:
        return all(bundle.needs_no_power_cycle for bundle in self.bundles)

    def order(self, kind: Kind) -> list[str]:
        """Return the bundle's own order of targets.

        In it, each write ends before the next begins.
        """
        return next((b.order[kind] for b in reversed(self.bundles) if kind in b.order), [])

    def overlaps_writes(self, platform: Platform, kind: Kind) -> bool:
        """Return whether a device's controllers are written in parallel."""
        profile = platform.profile_of(kind)
        return bool(profile and profile.overlap_writes and not self.order(kind))

    def images_for(
        self, platform: Platform, kind: Kind, hardware: Hardware | None = None
    ) -> list[Image]:
        """Return a device's images, in order.

        Hardware that is not known yet matches every image.
        """
        images: list[Image] = []
        for bundle in self.bundles:
            every = bundle.images_for(platform, kind)
            own = [
                i for i in every if hardware is None or i.match is None or i.match.fits(hardware)
            ]
            if bundle.extends:
                images = _patched(images, own)
            else:
                replaced = {image.target for image in every}
                images = [image for image in images if image.target not in replaced] + own
        profile = platform.profile_of(kind)
        if profile is None:
            return []
        # A bundle orders images between the power cycles that the hardware needs, not across them.
        targets = [*self.order(kind), *profile.order, *profile.targets]
        return sorted(
            (image for image in images if image.target in profile.targets),
            key=lambda image: (profile.round_of(image.target), targets.index(image.target)),
        )

    def mismatch(self, platform: Platform, kind: Kind, hardware: Hardware) -> str | None:
        """Return why this hardware can't take the release, or None.

        It is not a problem if a bundle that extends another has no image for this hardware.
        """
        images = self.images_for(platform, kind, hardware)
        whole = Release([bundle for bundle in self.bundles if not bundle.extends])
        lacking = {i.target for i in whole.images_for(platform, kind)} - {i.target for i in images}
        patterns = [pattern for image in images for pattern in image.expect]
        made = f"{hardware.manufacturer or 'an unknown maker'}'s part {hardware.part_number}"
        if lacking:
            return f"no image for its target {min(lacking)} matches {made}"
        if len(set(patterns)) < len(patterns):
            return f"two images for one of its components match {made}"
        return None


def _patched(base: list[Image], patch: list[Image]) -> list[Image]:
    for image in patch:
        # Where a patch accepts the version that is there anyway, that one has the fix in it.
        content = [
            pattern
            for pattern, accepted in image.expect.items()
            for other in base
            if pattern in other.expect and is_one_of(other.expect[pattern][0], accepted)
        ]
        if needed := image.without(content):
            kept = (other if other in patch else other.without(needed.expect) for other in base)
            base = [*filter(None, kept), needed]
    return base


def _rivals(image: Image, bundles: Iterable[Bundle]) -> list[tuple[Bundle, Image]]:
    """Return the images of these bundles that write the same target or components as this one."""
    return [
        (bundle, other)
        for bundle in bundles
        for other in bundle.images
        if other.kind is image.kind and not set(other.platforms).isdisjoint(image.platforms)
        if other.match == image.match or None in (other.match, image.match)
        if other.target == image.target or any(pattern_for(other, own) for own in image.expect)
    ]


class Catalogue:
    """Holds every known bundle, and resolves a pod's layers into a release."""

    def __init__(
        self,
        bundles: Sequence[Bundle],
        stamps: StampTable | None = None,
        banned: Collection[str] = (),
    ) -> None:
        self.bundles = {bundle.name: bundle for bundle in bundles}
        self.fixes = [bundle for bundle in bundles if bundle.is_fix]
        self.stamps = Stamps(stamps or {})
        self.banned = banned

    def release(self, layers: Sequence[str]) -> Release:
        return Release([bundle for name in layers for bundle in self._with_parents(name)])

    def wanted(self, name: str, layers: Sequence[str]) -> Release:
        """Return the release that rolling out this bundle asks of a pod with these layers."""
        return self.release([name, *self._outlasting(name, layers)])

    def layers_after(self, name: str, layers: Sequence[str], platform: Platform) -> list[str]:
        """Return a pod's layers once it has this bundle, dropping old ones that it replaces."""

        def images(names: list[str]) -> list[list[Image]]:
            return [self.release(names).images_for(platform, kind) for kind in Kind]

        def given(new: str, old: Sequence[str]) -> list[str]:
            on_top = [new, *self._outlasting(new, old)]
            below = [layer for layer in old if layer not in on_top]
            while below and images(below[1:] + on_top) == images(below + on_top):
                below.pop(0)  # nothing of it is left
            return below + on_top

        # A stepping stone is a layer only where the bundle has no image to replace it.
        stepped = layers
        for stone in self.stones(self.release([name])):
            stepped = stepped if self.is_past(stepped, stone) else given(stone, stepped)
        direct, by_stones = given(name, layers), given(name, stepped)
        return direct if direct == by_stones or images(direct) == images(by_stones) else by_stones

    def main_bundle(self, layers: Sequence[str]) -> str:
        """Return the newest layer that is not a fix, or the newest if all are fixes."""
        return next((n for n in reversed(layers) if not self.bundles[n].is_fix), layers[-1])

    def stones(self, release: Release) -> list[str]:
        """Return the stepping stones on the way to a release, the first one first."""
        path: list[str] = []
        for stone in filter(None, (bundle.requires for bundle in release.bundles)):
            path += [*self.stones(self.release([stone])), stone]
        return list(dict.fromkeys(path))

    def with_stones(self, release: Release) -> list[Release]:
        """Return a release, followed by each of its stepping stones."""
        return [release, *(self.release([stone]) for stone in self.stones(release))]

    def bundle_of(self, image: Image, release: Release) -> str:
        """Return the bundle that an image of a release, or of its stepping stones, comes from."""
        bundles = (bundle for each in self.with_stones(release) for bundle in each.bundles)
        return next(b.name for b in bundles if any(i.key == image.key for i in b.images))

    def follows(self, bundle: Bundle, earlier: str) -> bool:
        """Return whether a bundle extends or requires another, directly or through others."""
        parents = filter(None, (bundle.extends, bundle.requires))
        return any(name == earlier or self.follows(self.bundles[name], earlier) for name in parents)

    def with_fixes(self, release: Release, keys: Collection[str]) -> Release:
        """Return a release with the fix images that have these keys on top."""
        parts = [
            fix.model_copy(update={"images": images})
            for fix in self.fixes
            if (images := [image for image in fix.images if image.key in keys])
        ]
        return Release([*release.bundles, *parts]) if parts else release

    def outlasts(self, fix: Bundle, image: Image, release: Release) -> bool:
        """Return whether one image of a fix stays in place of what a release has for its parts.

        Comparison stamps decide. Where they don't, the fix stays, unless the release names it in
        `extends` or `requires`, or is another fix that it doesn't name.
        """
        rivals = _rivals(image, release.bundles)
        ways: set[str] = set()
        for platform in image.platforms:
            own = [other for _, other in reversed(rivals) if platform in other.platforms]
            ways |= {self._compare(image, pattern, own) for pattern in image.expect if own}
        if "down" in ways or "up" in ways or "unknown" not in ways:
            return "down" in ways
        last = rivals[-1][0]
        is_another_fix = last.is_fix and not self.follows(fix, last.name)
        return not (is_another_fix or any(self.follows(b, fix.name) for b in release.bundles))

    def _compare(self, image: Image, pattern: str, others: Iterable[Image]) -> str:
        """Return the direction from an image to the first other that has this part, or `same`."""
        for other in others:
            if theirs := pattern_for(other, pattern):
                if is_one_of(other.expect[theirs][0], image.expect[pattern]):
                    return "same"
                return direction(self.stamps.of(image, pattern), self.stamps.of(other, theirs))
        return "unknown"

    def _outlasting(self, name: str, layers: Sequence[str]) -> list[str]:
        """Return the fixes among a pod's layers that stay on top of a bundle."""
        release, staying = self.release([name]), []
        for index, fix in enumerate(self.bundles[layer] for layer in layers):
            if fix.is_fix and fix.name != name:
                since = self.release(layers[index + 1 :]).bundles
                in_force = (image for image in fix.images if not _rivals(image, since))
                staying += [fix.name] * any(self.outlasts(fix, i, release) for i in in_force)
        return staying

    def is_past(self, layers: Sequence[str], stone: str) -> bool:
        """Return whether a pod with these layers has had a stepping stone, or something newer."""
        bundles = self.release(layers).bundles
        if any(bundle.name == stone or self.follows(bundle, stone) for bundle in bundles):
            return True
        ways = {
            self._compare(image, pattern, (i for _, i in reversed(_rivals(image, bundles))))
            for image in self.release([stone]).images
            for pattern in image.expect
        }
        return "up" in ways and "down" not in ways

    def _with_parents(self, name: str) -> list[Bundle]:
        chain = [self.bundles[name]]
        while chain[0].extends and not chain[-1].is_fix:
            chain.insert(0, self.bundles[chain[0].extends])
        return chain
