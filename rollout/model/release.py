"""Works out what a pod should run, when bundles extend one another or cover only some targets.

A pod's *layers* are the bundles that it has been given, oldest first. A later bundle replaces the
earlier ones target by target, or component by component where it extends one. A fix also outlasts
every bundle that was added before it, so that a rollout already under way doesn't undo it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rollout.model.bundle import Bundle, Image, is_one_of
from rollout.model.device import Hardware
from rollout.model.platform import Kind, Platform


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

    def bundle_of(self, image: Image) -> str:
        return next(b.name for b in self.bundles if any(i.key == image.key for i in b.images))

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


class Catalogue:
    """Holds every known bundle, and resolves a pod's layers into a release."""

    def __init__(self, bundles: Sequence[Bundle]) -> None:
        """Index the bundles, which must be in the order that they were added."""
        self.bundles = {bundle.name: bundle for bundle in bundles}
        self._age = {name: index for index, name in enumerate(self.bundles)}

    def release(self, layers: Sequence[str]) -> Release:
        return Release([bundle for name in layers for bundle in self._with_parents(name)])

    def wanted(self, name: str, layers: Sequence[str]) -> Release:
        """Return the release that rolling out this bundle asks of a pod with these layers."""
        return self.release([name, *self._outlasting(name, layers)])

    def layers_after(self, name: str, layers: Sequence[str], platform: Platform) -> list[str]:
        """Return a pod's layers once it has this bundle, dropping old ones that it replaces."""
        on_top = [name, *self._outlasting(name, layers)]
        below = [layer for layer in layers if layer not in on_top]

        def images(names: list[str]) -> list[list[Image]]:
            return [self.release(names).images_for(platform, kind) for kind in Kind]

        while below and images(below[1:] + on_top) == images(below + on_top):
            below.pop(0)  # nothing of it is left
        return below + on_top

    def main_bundle(self, layers: Sequence[str]) -> str:
        """Return the newest layer that is not a fix, or the newest if all are fixes."""
        return next((n for n in reversed(layers) if not self.bundles[n].is_fix), layers[-1])

    def _outlasting(self, name: str, layers: Sequence[str]) -> list[str]:
        return [n for n in layers if self.bundles[n].is_fix and self._age[n] > self._age[name]]

    def _with_parents(self, name: str) -> list[Bundle]:
        chain = [self.bundles[name]]
        while chain[0].extends and not chain[-1].is_fix:
            chain.insert(0, self.bundles[chain[0].extends])
        return chain
