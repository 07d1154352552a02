"""What a bundle asks of one platform's pods."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from rollout.model.platform import Kind, Platform, Via
from rollout.model.release import Release


@dataclass(frozen=True)
class ImageWork:
    target: str
    lane: str  # images in one lane are written in turn
    seconds: float
    size: int
    stageable: bool


@dataclass(frozen=True)
class Work:
    platform: Platform
    tray: tuple[ImageWork, ...]
    switch: tuple[ImageWork, ...]
    shelf: tuple[ImageWork, ...]
    shelves_in_a_rack: int
    keeps_power: bool
    staging: bool = False
    one_at_a_time: bool = False  # switches and then trays, and the pod waits for every tray

    def as_usual(self) -> "Work":
        """The way that firmware is usually rolled out."""
        tray, switch = (
            tuple(replace(image, lane="") for image in images)
            for images in (self.tray, self.switch)
        )
        return replace(self, tray=tray, switch=switch, staging=False, one_at_a_time=True)

    @property
    def name(self) -> str:
        """The same for any two rollouts whose pods should take the same time."""
        kinds = {"tray": self.tray, "switch": self.switch, "shelf": self.shelf}
        words = [f"{kind}:{i.target}@{i.lane}" for kind, images in kinds.items() for i in images]
        flags = {"staged": self.staging, "live": self.keeps_power, "serial": self.one_at_a_time}
        return " ".join(words + [flag for flag, is_set in flags.items() if is_set])

    def bytes_to_send(self, stageable_only: bool = False) -> int:
        """Arming a staged image sends it again."""
        platform = self.platform
        shelves = self.shelves_in_a_rack * platform.racks
        devices = (self.tray, platform.compute_trays), (self.switch, platform.switch_trays)
        return sum(
            image.size * number
            for images, number in (*devices, (self.shelf, shelves))
            for image in images
            if image.stageable or not stageable_only
        )


def work_for(
    release: Release,
    platform: Platform,
    shelves_in_a_rack: int = 0,
    sizes: Mapping[str, int] | None = None,
    needed: Collection[tuple[Kind, str]] | None = None,
) -> Work:
    """`sizes` are by SHA-256. `needed` are the kinds and keys of the images that some pod lacks."""

    def images(kind: Kind) -> tuple[ImageWork, ...]:
        dialect = platform.dialect(kind)
        # A device gets only one of the variants that `match` chooses between.
        variants = {
            (image.target, *image.expect): image
            for image in release.images_for(platform, kind)
            if needed is None or (kind, image.key) in needed
        }
        return tuple(
            ImageWork(
                target=image.target,
                lane="" if release.order(kind) else target.controller,
                seconds=platform.times.write(kind, target),
                size=(sizes or {}).get(image.sha256, 0),
                stageable=target.via[0] is Via.MULTIPART,
            )
            for image in variants.values()
            if dialect and (target := dialect.targets[image.target])
        )

    trays, switches, shelves = images(Kind.COMPUTE), images(Kind.SWITCH), images(Kind.POWER)
    return Work(platform, trays, switches, shelves, shelves_in_a_rack, release.keeps_power)
