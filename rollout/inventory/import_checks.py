"""Checks an import's rows against each other, and against the rollouts under way."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import ClaimRow, FirmwareChangeRow, HoldRow
from rollout.inventory.entries import DeviceListing
from rollout.inventory.in_use import LATER, pods_in_use
from rollout.model.device import base_url
from rollout.model.platform import Kind, Platform
from rollout.model.text import count

Entries = Mapping[str, DeviceListing]
Found = Iterator[tuple[str, str]]  # the device to report it against, and the problem


def used_twice(devices: Entries) -> Found:
    """Yield a problem for each address or node name that an earlier device already has."""
    for column in ("bmc", "node", "os"):
        owners: dict[str, str] = {}
        for name, entry in devices.items():
            value = base_url(entry.bmc) if column == "bmc" else getattr(entry, column)
            if value and (owner := owners.setdefault(value, name)) != name:
                yield name, f"{column}: {value} belongs to {owner} too. Give each device its own."


def spelt_two_ways(before: Entries, after: Entries, where: Callable[[str], str]) -> Found:
    """Yield a problem for each name that differs from another only in case or spacing.

    `where` says where a device is listed. A pair that the inventory already has is let through.
    """
    for column in ("fabric", "pod", "rack", "name", "node"):
        first: dict[str, DeviceListing] = {}
        clashes: dict[str, tuple[DeviceListing, DeviceListing]] = {}
        for entry in after.values():
            if value := getattr(entry, column):
                key = folded(f"{entry.fabric}\0{value}" if column == "rack" else value)
                if getattr(other := first.setdefault(key, entry), column) != value:
                    clashes.setdefault(value, (entry, other))
        known = {getattr(entry, column) for entry in before.values()} if clashes else set()
        for value, (entry, other) in clashes.items():
            twin = getattr(other, column)
            is_said = column == "node" and (value, twin) == (entry.name, other.name)
            if not (is_said or {value, twin} <= known):
                text = f"{value!r} differs only in case or spacing from {twin!r}"
                yield entry.name, f"{column}: {text} {where(other.name)}. Spell them alike."


def folded(name: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return name if plain == name else plain  # which saves a copy of nearly every name


def renumbered_blocks(before: Entries, after: Entries) -> Found:
    """Yield a problem for each pod whose devices all move out while others move in.

    A pod's baseline and history go by its name, so they would pass to the wrong hardware.
    """
    kept, went_to = set(), {}
    came: dict[str, str] = {}  # the first device to join each pod
    for name, new in after.items():
        old = before.get(name)
        if old and old.pod == new.pod:
            kept.add(new.pod)
            continue
        came.setdefault(new.pod, name)
        if old:
            went_to[old.pod] = new.pod
    for pod, name in came.items():
        if pod in went_to and pod not in kept:
            text = (
                f"the blocks were renumbered: the devices of {pod} are now in {went_to[pod]}, and "
                f"{name} is in {pod}. Give each block the name of its pod in the inventory."
            )
            yield name, text


def wrong_serials(
    session: Session, changed: list[DeviceListing], before: Entries, after: Entries
) -> Found:
    """Yield a problem for each changed serial number that looks like a mistake.

    A new serial number means new hardware, so importing it erases what is known about the slot.
    """
    slots = Counter(entry.serial for entry in after.values())
    for entry in changed:
        name, new = entry.name, entry.serial
        old = before[name].serial if name in before else None
        if new in (None, old):
            continue
        if slots[new] > 1:
            yield name, f"serial: {new} is in {slots[new]:,} slots. Correct it, or leave it empty."
        elif old and old.lstrip("0") == new:
            fix = "Format the column as text, or leave the cell empty."
            yield name, f"serial: it is {old}, and has lost its leading zeros. {fix}"
        elif old and session.scalar(
            select(FirmwareChangeRow.id).filter_by(device=name, serial=new)
        ):
            fix = "Update the file; or if it is back, run `rollout inventory replace`."
            yield name, f"serial: {new} has left {name}, which now has {old}. {fix}"


def inconsistent_pods(
    devices: Entries, pods: Mapping[str, str], platforms: dict[str, Platform]
) -> Found:
    """Yield a problem for each pod that mixes platforms or fabrics, or has the wrong tray count.

    `pods` maps each pod to check to the device that its problems are reported against.
    """
    members: dict[str, list[DeviceListing]] = defaultdict(list)
    for entry in devices.values():
        if entry.pod in pods:
            members[entry.pod].append(entry)
    for pod, own in members.items():
        usual = Counter((d.fabric, d.platform) for d in own).most_common(1)[0][0]
        odd = [d for d in own if (d.fabric, d.platform) != usual]
        for each in odd:
            text = (
                f"{each.name} is {each.platform} in {each.fabric}, but the rest of {pod} is "
                f"{usual[1]} in {usual[0]}. A pod has one platform and one fabric."
            )
            yield each.name, text
        kinds = Counter(device.kind for device in own)
        for kind in () if odd else (Kind.COMPUTE, Kind.SWITCH):
            if kinds[kind] != (wanted := platforms[usual[1]].trays(kind)):
                fix = "List every tray, dead ones too" if kinds[kind] < wanted else _IF_REPLACED
                text = f"{pod} has {count(kinds[kind], f'{kind} tray')}, and a {usual[1]} pod has"
                yield pods[pod], f"{text} {wanted}. {fix}, or correct the pod or platform."


_IF_REPLACED = "Pass --retire-unlisted if one has taken another's place"


def reshaping(old: DeviceListing | None, new: DeviceListing | None) -> str | None:
    """Say how a change to one device changes what its pod is, or return None if it doesn't."""
    if old and new and old.pod == new.pod:
        changed = (c for c in ("fabric", "platform", "kind") if getattr(old, c) != getattr(new, c))
        return {
            "fabric": f"it moved to {new.fabric}",
            "platform": f"its platform became {new.platform}",
            "kind": "its devices changed",
        }.get(next(changed, ""))
    is_a_new_shelf = old is None and new is not None and new.kind is Kind.POWER
    return None if is_a_new_shelf else "its devices changed"


def in_use(
    session: Session, changed: list[DeviceListing], retired: list[DeviceListing], before: Entries
) -> Found:
    """Yield a problem for each change that a rollout or one of its holds forbids for now.

    A claimed pod takes no change. Any other that is in use takes new addresses and serial numbers.
    """
    busy, claimed = pods_in_use(session), set(session.scalars(select(ClaimRow.pod)))
    held = set(session.scalars(select(HoldRow.node)))
    for new in changed if busy or held else ():
        name, old = new.name, before.get(new.name)
        pods = {new.pod, (old or new).pod}
        if blocking := pods & (busy.keys() if reshaping(old, new) else claimed):
            yield name, f"{name} can't be changed while {busy[min(blocking)]}. {LATER}"
        elif old and old.node in held and (old.node, old.pod) != (new.node, new.pod):
            text = f"rollout holds the node {old.node}, so its name and pod can't change"
            yield name, f"{text} until it is free."
    for old in (entry for entry in retired if entry.pod in busy):
        yield old.name, f"{old.name} can't be retired while {busy[old.pod]}. {LATER}"
