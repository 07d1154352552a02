"""Describes the writes and restarts that a bundle needs on one platform's pods."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rollout.model.dialect import Via
from rollout.model.platform import Kind, Platform
from rollout.model.release import Release

Images = frozenset[tuple[Kind, str]]  # each is a kind of device and an image's key


@dataclass(frozen=True)
class Variant:
    """Says how one pod's work differs from simply writing the bundle."""

    unstaged: Images = frozenset()  # those that its devices can't stage
    stones: tuple[tuple[str, Images], ...] = ()  # each stepping stone, and what it needs of it
    goes_down: bool = False  # forced images are never staged


@dataclass(frozen=True)
class ImageWork:
    target: str
    lane: str  # images in one lane are written in turn
    seconds: float
    size: int
    stageable: bool
    is_refused_staging: bool = False  # the profile would allow it, but these devices can't
    round: int = 0  # the power cycles that come before it


@dataclass(frozen=True)
class Work:
    """Lists the images that one pod's devices need, and how they are applied."""

    platform: Platform = field(hash=False)
    tray: tuple[ImageWork, ...]
    switch: tuple[ImageWork, ...]
    shelf: tuple[ImageWork, ...]
    shelves_in_a_rack: int
    keeps_power: bool
    staging: bool = False
    one_at_a_time: bool = False  # switches and then trays, and the pod waits for every tray
    leaves: tuple[float, float] | None = None  # seconds to stage them, and to have them back

    def as_usual(self) -> "Work":
        """Return this work as it is usually done: unstaged, and one image after another."""
        tray, switch = (
            tuple(replace(image, lane="") for image in images)
            for images in (self.tray, self.switch)
        )
        return replace(self, tray=tray, switch=switch, staging=False, one_at_a_time=True)

    @property
    def name(self) -> str:
        """Return a key that is equal for any two rollouts whose pods should take the same time."""
        kinds = {"tray": self.tray, "switch": self.switch, "shelf": self.shelf}
        words = [f"{kind}:{i.target}@{i.lane}" for kind, images in kinds.items() for i in images]
        words += [
            f"{kind} cycles:{i[-1].round + 1}" for kind, i in kinds.items() if i and i[-1].round
        ]
        words += [
            f"{kind} unstaged:{i.target}"
            for kind, images in kinds.items()
            for i in images
            if self.staging and i.is_refused_staging
        ]
        flags = {"staged": self.staging, "live": self.keeps_power, "serial": self.one_at_a_time}
        flags["leaves"] = bool(self.leaves)
        return " ".join(words + [flag for flag, is_set in flags.items() if is_set])

    @property
    def restarts(self) -> int:
        """Return the most restarts that one of the pod's devices needs."""
        return max((image.round + 1 for image in self.tray + self.switch), default=0)

    def bytes_to_send(self, stageable_only: bool = False) -> int:
        """Return the bytes uploaded to one pod. Arming a staged image uploads it again."""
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
    steps: Sequence[tuple[Release, Collection[tuple[Kind, str]] | None]],
    platform: Platform,
    shelves_in_a_rack: int,
    sizes: Mapping[str, int],
    unstaged: Images,
) -> Work:
    """Return the work that a release needs on one of this platform's pods.

    `steps` has the stepping stones and then the release, each with the images that are needed of
    it, or None for all. `sizes` is keyed by SHA-256.
    """

    def images(kind: Kind) -> tuple[ImageWork, ...]:
        profile = platform.profile_of(kind)
        if profile is None:
            return ()
        # A device gets only one of the variants that `match` chooses between.
        variants = {
            ((step, profile.round_of(image.target)), (image.target, *image.expect)): image
            for step, (release, needed) in enumerate(steps)
            for image in release.images_for(platform, kind)
            if needed is None or (kind, image.key) in needed
        }
        rounds = sorted({key[0] for key in variants})
        overlaps = steps[-1][0].overlaps_writes(platform, kind)
        work = []
        for key, image in variants.items():
            target, number = profile.targets[image.target], rounds.index(key[0])
            may_stage = target.first_via is Via.MULTIPART and not number
            is_refused = may_stage and (kind, image.key) in unstaged
            work.append(
                ImageWork(
                    target=image.target,
                    lane=target.controller if overlaps else "",
                    seconds=platform.times.write(kind, target),
                    size=sizes.get(image.sha256, 0),
                    stageable=may_stage and not is_refused,
                    is_refused_staging=is_refused,
                    round=number,
                )
            )
        return tuple(work)

    trays, switches, shelves = images(Kind.COMPUTE), images(Kind.SWITCH), images(Kind.POWER)
    return Work(platform, trays, switches, shelves, shelves_in_a_rack, steps[-1][0].keeps_power)
