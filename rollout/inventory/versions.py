"""Finds which devices run which versions, now or at an earlier time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache

from sqlalchemy.orm import Session

from rollout.inventory.as_of import select_listed, versions_as_of
from rollout.inventory.selectors import select_devices
from rollout.inventory.survey import Survey, oldest_read
from rollout.inventory.switches import switch_rows
from rollout.model.bundle import is_one_of
from rollout.model.device import prefix_of
from rollout.model.documents.inventory import RunningVersion, Versions
from rollout.model.ethernet import OS
from rollout.model.platform import Kind

# A device is compared with this many of the fullest lists of components. That is enough for every
# maker on one platform, and bounds the work where each device has ids of its own.
_FULLEST_LISTS = 20


@dataclass(frozen=True)
class _Group:
    """Lists devices of one platform and kind that have the same versions."""

    platform: str
    kind: Kind
    names: list[str]
    versions: Mapping[str, str | None]


def find_versions(
    session: Session,
    selectors: Sequence[str],
    component: str | None,
    version: str | None,
    moment: datetime | None,
) -> Versions:
    """Return who runs what. The whole fleet is read, to learn what each device should list."""
    found = Versions(as_of=moment, component=component, version=version)
    if moment:
        groups, unknown, selected = _then(session, selectors, moment)
    else:
        selection, survey = select_devices(session, selectors), Survey(session)
        pods = set(selection.pods)
        selected = {n for n, d in survey.devices.items() if d.pod in pods and selection.has(n)}
        groups, unknown = (
            _now(survey, by_stable_name=bool(prefix_of(component or ""))),
            survey.unknown,
        )
        times = survey.read_times()
        selected.update(selection.switches)
        for row in switch_rows(session):
            if row.version and row.scanned_at:
                groups.append(_Group(row.platform, Kind.ETHERNET, [row.name], {OS: row.version}))
                times[row.name] = row.scanned_at
            else:
                unknown[row.name] = "never scanned"
        found.oldest_read = oldest_read({n: at for n, at in times.items() if n in selected})
    groups = _narrowed(groups, component or "*")
    expected, running = _Expected(groups), defaultdict[tuple[str, str], list[str]](list)
    found.devices = sum(name in selected for name in unknown)
    for group in groups:
        names = [name for name in group.names if name in selected]
        found.devices += len(names)
        if gap := expected.gap_in(group, component):
            unknown |= dict.fromkeys(names, gap)
        for part, its in group.versions.items() if names else ():
            if its and (version is None or is_one_of(its, [version.strip()])):
                running[part, its] += names
    found.versions = [
        RunningVersion(component=part, version=its, count=len(names), devices=sorted(names))
        for (part, its), names in sorted(running.items())
    ]
    found.unknown = {name: why for name, why in sorted(unknown.items()) if name in selected}
    return found


def _now(survey: Survey, by_stable_name: bool) -> list[_Group]:
    groups: dict[int, _Group] = {}
    for pod in survey.pods:
        for alike in pod.read:
            if (key := id(alike.versions)) not in groups:
                versions = alike.versions if by_stable_name else alike.listed
                groups[key] = _Group(pod.platform.name, alike.devices[0].kind, [], versions)
            groups[key].names.extend(device.name for device in alike.devices)
    return list(groups.values())


def _then(
    session: Session, selectors: Sequence[str], moment: datetime
) -> tuple[list[_Group], dict[str, str], set[str]]:
    """Return the groups at a moment, the devices that had no versions, and the selected ones."""
    devices = versions_as_of(session, moment)
    groups: dict[object, _Group] = {}
    unknown = {}
    for device in devices:
        platform, kind, versions = device["platform"], Kind(device["kind"]), device["firmware"]
        if versions:
            key = platform, kind, *versions.items()
            group = groups.setdefault(key, _Group(platform, kind, [], versions))
            group.names.append(device["name"])
        else:
            unknown[device["name"]] = "the hardware in its slot had not been read"
    return list(groups.values()), unknown, {d["name"] for d in select_listed(devices, selectors)}


def _narrowed(groups: Iterable[_Group], glob: str) -> list[_Group]:
    """Keep only the components that match a glob, in either case."""
    matches = cache(lambda name: name == glob or fnmatchcase(name.casefold(), glob.casefold()))
    return [
        _Group(g.platform, g.kind, g.names, {n: v for n, v in g.versions.items() if matches(n)})
        for g in groups
    ]


class _Expected:
    """Knows which components a device should list, from those that similar devices list.

    A switch has no GPU, and that is no gap. A tray whose host was off lists none, and that is one.
    """

    def __init__(self, groups: Sequence[_Group]) -> None:
        self._kinds = {group.kind for group in groups if group.versions}
        lists: dict[tuple[str, Kind], set[frozenset[str]]] = defaultdict(set)
        for group in groups:
            lists[group.platform, group.kind].add(frozenset(group.versions))
        self._fullest = {
            model: sorted(each, key=lambda ids: (-len(ids), sorted(ids)))[:_FULLEST_LISTS]
            for model, each in lists.items()
        }

    def gap_in(self, group: _Group, glob: str | None) -> str | None:
        """Return why these devices may run a version that they don't show, or None."""
        own = group.versions.keys()
        if not self._kinds:
            return f"no device lists a component that matches {glob}"
        if not own and group.kind in self._kinds:
            return f"it lists no component that matches {glob}, though others of its kind do"
        if blank := [name for name, version in group.versions.items() if not version]:
            return f"it gave no version for {min(blank)}"
        fuller = (ids for ids in self._fullest[group.platform, group.kind] if own < ids)
        return next((f"it lists no {min(ids - own)}, though others do" for ids in fuller), None)
