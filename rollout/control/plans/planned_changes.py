"""Sum up what a plan changes: each component's versions, the downgrades, and the pods' paths."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from rollout.inventory.missing_images import Needs
from rollout.model.device import Device
from rollout.model.plan import PlannedChange, PlannedPath
from rollout.model.platform import Kind, Platform
from rollout.model.release import Release
from rollout.model.text import count, some
from rollout.model.upgrade_path import Change, UpgradePath
from rollout.planning.forecast.work import Images


def stones_for(
    stones: Sequence[str], paths: Sequence[UpgradePath]
) -> tuple[tuple[str, Images], ...]:
    """Return those of the stepping stones that a pod's devices need, each with its images."""
    images: dict[str, set[tuple[Kind, str]]] = defaultdict(set)
    for path in paths:
        for stone in path.stones:
            images[stone.bundle] |= {(path.start.kind, key) for key in stone.images}
    return tuple((name, frozenset(images[name])) for name in stones if name in images)


class PlannedChanges:
    """This counts a plan's devices by their paths, and describes the paths."""

    def __init__(self, needs: Needs, bundle: str, held_by_others: Collection[str]) -> None:
        self._needs, self._bundle, self._held_by_others = needs, bundle, held_by_others
        self._devices: dict[UpgradePath, list[str]] = defaultdict(list)
        self._pods_via: dict[tuple[str, ...], list[str]] = defaultdict(list)

    def add_pod(
        self, name: str, release: Release, platform: Platform, devices: Sequence[Device]
    ) -> None:
        """Count a pod's devices, except those that the rollout will leave behind."""
        in_use = [d for d in devices if d.excluded is None and d.node not in self._held_by_others]
        paths = []
        for path, alike in self._needs.paths(release, platform, in_use):
            if not path.obstacle:
                paths.append(path)
                self._devices[path] += [device.name for device in alike]
        stones = self._needs.known.stones(release)
        if stones and any(path.changes for path in paths):
            self._pods_via[tuple(stone for stone, _ in stones_for(stones, paths))].append(name)

    @property
    def changes(self) -> list[PlannedChange]:
        devices: Counter[Change] = Counter()
        for path, names in self._devices.items():
            devices.update(dict.fromkeys(path.changes, len(names)))
        return [
            PlannedChange(
                component=c.component,
                old=c.old,
                to=c.new,
                devices=devices[c],
                direction=c.direction,
            )
            for c in sorted(devices, key=lambda c: (c.component, -devices[c], c.old or "", c.new))
        ]

    @property
    def paths(self) -> list[PlannedPath]:
        shortest_first = sorted(self._pods_via, key=len)
        return [PlannedPath(via=list(via), pods=self._pods_via[via]) for via in shortest_first]

    @property
    def downgrade(self) -> str | None:
        """Return why the plan needs --allow-downgrade, or None."""
        reasons = [path for path in self._devices if path.downgrade]
        if not reasons:
            return None
        names = [name for path in reasons for name in self._devices[path]]
        return f"on {some(names, 1)}, {reasons[0].downgrade}"

    def warnings(self) -> Iterator[str]:
        kept: Counter[str] = Counter()
        unsure: list[str] = []
        for path, names in self._devices.items():
            kept.update(dict.fromkeys(set(path.fixes) - {self._bundle}, len(names)))
            unsure += names if path.may_meet_floor else []
        for fix, devices in kept.items():
            yield (
                f"The fix {fix} stays on {count(devices, 'device')}, since what {self._bundle} has "
                "for its components is older, or not known to be newer."
            )
        if unsure:
            yield (
                f"The downgrade may be below a security floor of {some(unsure)}. No scan has seen "
                "a device run the older firmware, so its security version is not known."
            )
