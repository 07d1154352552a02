"""Finds the pods and devices that selectors such as `fabric=hall-a` and `pod!=pod-01` mean.

Selectors with the same key are alternatives, and selectors with different keys must all match.
`K!=V` then takes away whatever matches it. A pod in two racks matches by either of them, and a leaf
switch also matches whatever one of its pods does.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import IN_USE, DeviceRow, PodRow
from rollout.inventory.layout import at_least
from rollout.inventory.switches import listed_switches
from rollout.model.errors import Invalid, suggest
from rollout.model.ethernet import Switch

_KEYS = ("fabric", "platform", "pod", "rack", "device", "plane")

Place = Mapping[str, Any]  # a value for each key


class _Selector(NamedTuple):
    key: str
    excludes: bool
    glob: str

    def among(self, values: Iterable[str]) -> set[str]:
        return {value for value in values if value == self.glob or fnmatchcase(value, self.glob)}


@dataclass(frozen=True)
class Selection:
    """Lists the selected pods. `devices` is None unless a selector names devices."""

    pods: list[str]
    devices: frozenset[str] | None = None
    switches: Sequence[str] = ()  # Ethernet switches

    @property
    def names(self) -> list[str]:
        """Return the pods and the switches."""
        return [*self.pods, *self.switches]

    def has(self, device: str) -> bool:
        """Return whether a device of one of the selected pods is selected."""
        return self.devices is None or device in self.devices


def select_devices(session: Session, selectors: Sequence[str] = ()) -> Selection:
    """Return what the selectors mean. Raise Invalid if one is malformed or matches nothing."""
    return matching([*places(session, selectors), *switch_places(session)], selectors)


def select_pods(session: Session, selectors: Sequence[str] = ()) -> list[str]:
    return select_whole_pods(session, selectors).pods


def select_whole_pods(session: Session, selectors: Sequence[str] = ()) -> Selection:
    """Return what the selectors mean, for a command that can't take a part of a pod."""
    selection = select_devices(session, selectors)
    if selection.devices is not None:
        raise Invalid("--select device=…: this command takes whole pods. Select by pod instead.")
    return selection


def places(
    session: Session, selectors: Iterable[str], pods: Collection[str] | None = None
) -> list[Place]:
    """Return where each rack of each pod is, or each device if one of the selectors needs that.

    With `pods`, the other pods may be left out.
    """
    columns = [PodRow.fabric, PodRow.platform, DeviceRow.pod, DeviceRow.rack]
    if any(selector.key == "device" for selector in _parse(selectors)):
        columns.append(DeviceRow.name)
    query = select(*columns).select_from(DeviceRow).join(PodRow).where(IN_USE).distinct()
    if pods is not None:
        query = query.where(at_least(DeviceRow.pod, pods))
    return [dict(zip(_KEYS, row, strict=False)) for row in session.execute(query)]


def switch_places(session: Session) -> list[Place]:
    """Return where each Ethernet switch is. Each of its keys has a set of values."""
    switches = listed_switches(session).values()
    of_pod = defaultdict(list)
    for place in places(session, ()) if any(switch.pods for switch in switches) else ():
        of_pod[place["pod"]].append(place)
    return [
        switch_place(switch, [place for pod in switch.pods for place in of_pod[pod]])
        for switch in switches
    ]


def switch_place(switch: Switch, of_its_pods: Sequence[Place] = ()) -> Place:
    return {
        "switch": switch.name,
        "device": {switch.name},
        "fabric": {switch.fabric},
        "pod": set(switch.pods),
        "plane": {switch.plane} - {None},
        "rack": {switch.rack, *(place["rack"] for place in of_its_pods)},
        "platform": {switch.platform, *(place["platform"] for place in of_its_pods)},
    }


def matching(rows: Sequence[Place], selectors: Sequence[str], strict: bool = True) -> Selection:
    """Return what the selectors mean among these places.

    Only a `strict` call refuses a selector that matches nothing. A stored one may have outlived
    its pods.
    """
    parsed = _parse(selectors)
    switches = [row for row in rows if "switch" in row]
    rows = [row for row in rows if "switch" not in row] if switches else rows
    wanted: dict[str, set[str]] = defaultdict(set)
    unwanted: dict[str, set[str]] = defaultdict(set)
    for selector in parsed:
        values = {row[selector.key] for row in rows if selector.key in row}
        values.update(*(switch[selector.key] for switch in switches))
        found = selector.among(values)
        if strict and not found:
            written = f"{selector.key}{'!' * selector.excludes}={selector.glob}"
            raise Invalid(f"--select {written} matches nothing. {suggest(selector.glob, values)}")
        (unwanted if selector.excludes else wanted)[selector.key] |= found
    named = [
        switch["switch"]
        for switch in switches
        if all(switch[key] & values for key, values in wanted.items())
        if not any(switch[key] & values for key, values in unwanted.items())
    ]
    spared = unwanted.pop("device", set())
    left_out = {row["pod"] for key in unwanted for row in rows if row.get(key) in unwanted[key]}
    chosen = [
        row
        for row in rows
        if row["pod"] not in left_out and row.get("device") not in spared
        if all(row.get(key) in values for key, values in wanted.items())
    ]
    if strict and parsed and not (chosen or named):
        raise Invalid("No pod matches all the --select options together. Drop one.")
    # Leaving a switch out takes nothing from any pod.
    spared -= {switch["switch"] for switch in switches}
    names_devices = "device" in wanted or bool(spared)
    devices = frozenset(row["device"] for row in chosen) if names_devices else None
    return Selection(sorted({row["pod"] for row in chosen}), devices, named)


def stays_fixed(selectors: Sequence[str]) -> bool:
    """Return whether the selectors name their places outright, so that no new fabric can match."""
    places = (each for each in _parse(selectors) if each.key not in ("platform", "plane"))
    wanted = [each for each in places if not each.excludes]
    with_globs = {each.key for each in wanted if set(each.glob) & set("*?[")}
    return any(each.key not in with_globs for each in wanted)


def _parse(selectors: Iterable[str]) -> list[_Selector]:
    parsed = []
    for selector in [selectors] if isinstance(selectors, str) else selectors:
        parts = re.fullmatch(r"([^=]*?)(!?)=(.+)", selector, re.DOTALL)
        if not parts:
            raise Invalid(f"--select {selector}: write KEY=VALUE, such as fabric=hall-a.")
        if parts[1] not in _KEYS:
            raise Invalid(f"--select {selector}: unknown key. {suggest(parts[1], _KEYS)}")
        parsed.append(_Selector(parts[1], bool(parts[2]), parts[3]))
    return parsed
