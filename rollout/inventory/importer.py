"""Imports devices into the inventory: all of them, or none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import (
    IN_USE,
    DeviceChangeRow,
    DeviceRow,
    FabricRow,
    HoldRow,
    PodRow,
    RackRow,
    SwitchRow,
)
from rollout.files.listing import Listing, is_switch
from rollout.inventory import import_checks
from rollout.inventory.entries import BATCH, DEVICE_COLUMNS, DeviceListing, entry_of, stored_entries
from rollout.inventory.firmware import forget_hardware
from rollout.inventory.platforms import store_platforms
from rollout.inventory.retiring import forget_empty_pods, remove
from rollout.inventory.switch_import import SwitchChanges, apply_switches, compare_switches
from rollout.inventory.switch_records import as_listed
from rollout.model.documents.inventory import ListedDevice, ListingChange
from rollout.model.errors import InputError
from rollout.model.ethernet import Switch
from rollout.model.platform import Platform

T = TypeVar("T")


@dataclass(frozen=True)
class Difference:
    """Describes how a listing differs from the inventory."""

    added: list[DeviceListing]
    updated: list[tuple[DeviceListing, DeviceListing]]  # as it is, and as it would be
    retired: list[DeviceListing]
    unchanged: int
    pods: int
    switches: SwitchChanges

    @property
    def counts(self) -> dict[str, int]:
        sizes = {
            name: len(getattr(self, name)) + len(getattr(self.switches, name))
            for name in ("added", "updated", "retired")
        }
        moved = sum(old.pod != new.pod for old, new in self.updated)
        unchanged = self.unchanged + self.switches.unchanged
        return sizes | {"moved": moved, "unchanged": unchanged, "pods": self.pods}

    @property
    def other_hardware(self) -> list[str]:
        """Return the slots whose serial number changes."""
        return [old.name for old, new in self.updated if old.serial not in (None, new.serial)]

    @property
    def reshaped(self) -> dict[str, str]:
        """Return the pods that are no longer what a plan took them for, each with the change."""
        return {
            entry.pod: change
            for old, new in self._pairs()
            if (change := import_checks.reshaping(old, new))
            for entry in (old, new)
            if entry
        }

    def _pairs(self) -> Iterator[tuple[DeviceListing | None, DeviceListing | None]]:
        yield from ((None, new) for new in self.added)
        yield from self.updated
        yield from ((old, None) for old in self.retired)

    def changes(self) -> list[ListingChange]:
        """Return each device that is added, updated or retired."""
        # Validating would give each document a set of its own, which doubles the memory needed.
        of_device, of_change = set(ListedDevice.model_fields), set(ListingChange.model_fields)

        def listed(entry: DeviceListing | Switch | None) -> ListedDevice | None:
            if isinstance(entry, Switch):
                return ListedDevice(**as_listed(entry))
            return ListedDevice.model_construct(of_device, **entry._asdict()) if entry else None

        switches = self.switches
        pairs = chain(
            self._pairs(),
            ((None, new) for new in switches.added),
            switches.updated,
            ((old, None) for old in switches.retired),
        )
        return [
            ListingChange.model_construct(
                of_change, name=entry.name, before=listed(old), after=listed(new)
            )
            for old, new in pairs
            if (entry := old or new)
        ]


def compare(
    session: Session, listing: Listing, platforms: dict[str, Platform], retire_unlisted: bool
) -> Difference:
    """Compare a listing with the inventory, matching devices by name.

    This uses up the listing's rows. If it has problems, raise one InputError that names them all.
    """
    before, problems = stored_entries(session), listing.problems
    # An unreadable row could belong to any pod, which would then seem to lack a tray.
    has_lost_rows = bool(problems.lines)
    entries: dict[str, DeviceListing] = {}
    lines: dict[str, int] = {}
    in_doubt = set()
    switch_rows, switch_names = [], set(session.scalars(select(SwitchRow.name)))
    for line, cells in listing.take_rows():
        if is_switch(cells):
            switch_rows.append((line, cells))
            continue
        old = before.get(cells["name"])
        name = old.name if old else cells["name"]
        try:
            if name and name in lines:
                raise ValueError(f"name: {name} is on line {lines[name]} too. List it once.")
            if name in switch_names:
                raise ValueError(f"name: {name} is, or was, an Ethernet switch. Use another.")
            lines[name] = line
            entries[name] = _sharing(old, entry_of(cells, old, platforms))
        except ValueError as error:
            problems.add(line, error)
            in_doubt.add(cells["pod"])
    if not (entries or switch_rows or problems.lines):
        text = f"{problems.source}: it lists no devices. Add a row for each."
        raise InputError("\n".join([text, *problems.warnings]))

    first_device: dict[str, str] = {}
    for name, entry in entries.items():
        first_device.setdefault(entry.pod, name)
        first_device.setdefault(before.get(name, entry).pod, name)
    pods = {entry.pod for entry in entries.values()}
    unlisted = {name: entry for name, entry in before.items() if name not in lines}
    retired = [e for e in unlisted.values() if retire_unlisted and e.pod in pods]
    for entry in retired:
        del unlisted[entry.name]
    after = unlisted | entries
    changed = [entry for name, entry in entries.items() if entry != before.get(name)]
    checkable = {} if has_lost_rows or "" in in_doubt else first_device
    checkable = {pod: name for pod, name in checkable.items() if pod not in in_doubt}

    def where(name: str) -> str:
        return (
            f"at {problems.place(lines[name])}" if name in lines else f"in the inventory ({name})"
        )

    for name, text in chain(
        import_checks.used_twice(after),
        import_checks.spelt_two_ways(before, after, where),
        import_checks.renumbered_blocks(before, after) if listing.has_pods_from_blocks else (),
        import_checks.wrong_serials(session, changed, before, after),
        import_checks.inconsistent_pods(after, checkable, platforms),
        import_checks.in_use(session, changed, retired, before),
    ):
        pod = (after.get(name) or before[name]).pod
        problems.add(lines.get(name) or lines.get(first_device.get(pod, ""), 1), text)
    # A tray's bad row would make its pod look unknown to every leaf.
    switch_rows = [] if problems.lines else switch_rows
    switches = compare_switches(session, switch_rows, after, problems, retire_unlisted)
    problems.refuse_if_any()
    return Difference(
        added=[entry for entry in changed if entry.name not in before],
        updated=[(before[entry.name], entry) for entry in changed if entry.name in before],
        retired=retired,
        unchanged=len(entries) - len(changed),
        pods=len(pods),
        switches=switches,
    )


def apply(
    session: Session, difference: Difference, platforms: dict[str, Platform], operator: Operator
) -> dict[str, str]:
    """Write an import's changes, and return the holds that remain on retired nodes."""
    now = utc_now()
    store_platforms(session, platforms)
    _store_places(session, difference.added + [new for _, new in difference.updated])
    for name in difference.other_hardware:
        forget_hardware(session, session.get_one(DeviceRow, name), operator.name)
    were_retired = set(session.scalars(select(DeviceRow.name).where(~IN_USE)))
    known: list[tuple[DeviceListing | None, DeviceListing]] = [*difference.updated]
    known += [(None, new) for new in difference.added if new.name in were_retired]
    for batch in _batches(known):
        past = [{"device": n.name, "until": now, "was": o and o._asdict()} for o, n in batch]
        session.connection().execute(insert(DeviceChangeRow), past)
        session.execute(update(DeviceRow), [_row(new) | {"retired_at": None} for _, new in batch])
    for added in _batches(_row(new) for new in difference.added if new.name not in were_retired):
        # The connection inserts these in one statement, which the ORM would not.
        session.connection().execute(insert(DeviceRow).values(added_at=now), added)
    pod_of = {entry.node: entry.pod for entry in difference.added}
    pod_of |= {new.node: new.pod for _, new in difference.updated}
    for hold in session.scalars(select(HoldRow)):  # a retired node may return to another pod
        hold.pod = pod_of.get(hold.node, hold.pod)
    forget_empty_pods(session, {old.pod for old, new in difference.updated if old.pod != new.pod})
    apply_switches(session, difference.switches, operator.name)
    return remove(session, difference.retired, operator)


def _sharing(old: DeviceListing | None, new: DeviceListing) -> DeviceListing:
    """Return `new`, made of `old`'s values where they are equal, so that each is in memory once."""
    if old is None or old == new:
        return old or new
    return DeviceListing._make(
        was if was == now else now for was, now in zip(old, new, strict=True)
    )


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, BATCH)):
        yield batch


def _row(entry: DeviceListing) -> dict[str, object]:
    return dict(zip(DEVICE_COLUMNS, entry[: len(DEVICE_COLUMNS)], strict=True))


def _store_places(session: Session, changed: list[DeviceListing]) -> None:
    """Create or update the fabrics, racks and pods that these devices are in."""
    fabrics = {entry.fabric for entry in changed} - set(session.scalars(select(FabricRow.name)))
    known_racks = {(f, name) for f, name in session.execute(select(RackRow.fabric, RackRow.name))}
    racks = {(entry.fabric, entry.rack) for entry in changed} - known_racks
    known_pods = set(session.scalars(select(PodRow.name)))
    pods = {e.pod: {"name": e.pod, "fabric": e.fabric, "platform": e.platform} for e in changed}
    for statement, values in (
        (insert(FabricRow), [{"name": name} for name in fabrics]),
        (insert(RackRow), [{"fabric": fabric, "name": name} for fabric, name in racks]),
        (insert(PodRow), [pod for name, pod in pods.items() if name not in known_pods]),
        (update(PodRow), [pod for name, pod in pods.items() if name in known_pods]),
    ):
        if values:
            session.execute(statement, values)
