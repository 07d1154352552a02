"""Checks and stores the rows of an import that are Ethernet switches."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import delete, insert, select, update
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import DeviceRow, FabricRow, LeafPodRow, SwitchRow
from rollout.files import ranges
from rollout.files.problems import Problems
from rollout.files.table import Row
from rollout.inventory.entries import DeviceListing, check_cells, serial_in
from rollout.inventory.import_checks import folded
from rollout.inventory.switches import forget_switch_hardware, listed_switches
from rollout.model.errors import Conflict, suggest
from rollout.model.ethernet import SWITCH_PLATFORMS, Switch, switch_url

# A word, or a range such as pod-[01,03], between spaces, commas or semicolons.
_POD = re.compile(r"(?:[^\s,;\[]|\[[^\]]*\]?)+")


@dataclass
class SwitchChanges:
    """Describes how a listing's switches differ from the inventory's."""

    added: list[Switch] = field(default_factory=list)
    updated: list[tuple[Switch, Switch]] = field(default_factory=list)  # as it is, and would be
    retired: list[Switch] = field(default_factory=list)
    unchanged: int = 0

    @property
    def moved(self) -> list[str]:
        """Return the switches that are no longer what a plan took them for."""
        moved = (old for old, new in self.updated if _place(old) != _place(new))
        return [switch.name for switch in (*moved, *self.retired)]

    @property
    def other_hardware(self) -> list[str]:
        return [old.name for old, new in self.updated if old.serial not in (None, new.serial)]


def _place(switch: Switch) -> tuple[object, ...]:
    return switch.fabric, switch.platform, switch.plane, switch.pods


def compare_switches(
    session: Session,
    rows: Sequence[Row],
    trays: Mapping[str, DeviceListing],
    problems: Problems,
    retire_unlisted: bool,
) -> SwitchChanges:
    """Compare the listed switches with the inventory, and add what is wrong to `problems`.

    `trays` has every other device, as the import would leave it.
    """
    if not rows:
        return SwitchChanges()
    before, fabric_of = listed_switches(session), {e.pod: e.fabric for e in trays.values()}
    were_trays = set(session.scalars(select(DeviceRow.name)))
    listed: dict[str, Switch] = {}
    lines: dict[str, int] = {}
    for line, cells in rows:
        name = cells["name"]
        try:
            if name and name in lines:
                raise ValueError(f"name: {name} is on line {lines[name]} too. List it once.")
            if name in trays or name in were_trays:
                raise ValueError(f"name: {name} is, or was, a tray. Give the switch its own.")
            lines[name] = line
            listed[name] = _switch_of(cells, before.get(name), fabric_of)
        except ValueError as error:
            problems.add(line, error)
    fabrics = {switch.fabric for switch in listed.values()} if retire_unlisted else set()
    retired = [s for name, s in before.items() if name not in lines and s.fabric in fabrics]
    going = {switch.name for switch in retired} | lines.keys()
    after = {name: switch for name, switch in before.items() if name not in going} | listed
    changed = [switch for name, switch in listed.items() if switch != before.get(name)]
    known = {*fabric_of.values(), *(switch.fabric for switch in before.values())}
    problems.warnings += [
        f"The fabric {fabric!r} is new, and has spines but no pod. If they belong to another, "
        "correct that, or its planes will be judged without them."
        for fabric in sorted({switch.fabric for switch in changed} - known if known else ())
    ]
    claimed = _claims(session)
    busy = (
        (s.name, f"{s.name} can't be changed while rollout {claimed[s.name]} is working on it.")
        for s in (*changed, *retired)
        if s.name in claimed
    )
    for name, text in (*_clashes(after, set(fabric_of.values())), *busy):
        problems.add(lines.get(name, 1), text)
    return SwitchChanges(
        added=[switch for switch in changed if switch.name not in before],
        updated=[(before[switch.name], switch) for switch in changed if switch.name in before],
        retired=retired,
        unchanged=len(listed) - len(changed),
    )


def _claims(session: Session) -> dict[str, str | None]:
    claims = select(SwitchRow.name, SwitchRow.claimed_by).where(SwitchRow.claimed_by.is_not(None))
    return dict(session.execute(claims).all())


def _switch_of(cells: dict[str, str], old: Switch | None, fabric_of: Mapping[str, str]) -> Switch:
    """Parse one row, or raise ValueError. A column that the file lacks keeps its old value."""
    if cells.get("bmc"):
        raise ValueError("bmc: an Ethernet switch has none. Put its address under `os`.")
    plain = {key: cells.get(key, "") for key in ("fabric", "name", "platform", "plane", "serial")}
    check_cells(plain | ({"rack": cells["rack"]} if cells["rack"] else {}), old)
    platform = cells["platform"].lower()
    if platform not in SWITCH_PLATFORMS:
        hint = suggest(platform, SWITCH_PLATFORMS)
        raise ValueError(f"platform: {cells['platform']!r} is not an Ethernet platform. {hint}")
    address = cells.get("os", old and old.os) or None
    if platform != "command":
        if not address:
            raise ValueError("os: it is empty. Give the switch's address.")
        try:
            switch_url(address, platform)
        except ValueError as error:
            raise ValueError(f"os: {error}") from None
    plane = cells.get("plane", old and old.plane) or None
    pods = _pods(cells["pod"], fabric_of) if "pod" in cells else old.pods if old else ()
    if bool(plane) == bool(pods):
        raise ValueError(
            "a leaf lists its pods under `pod`, and a spine has a `plane`. "
            f"Give {cells['name']} just one of them."
        )
    if elsewhere := next((pod for pod in pods if fabric_of.get(pod) != cells["fabric"]), None):
        raise ValueError(f"pod: {elsewhere} is not in {cells['fabric']}. Make the fabrics agree.")
    serial = serial_in(cells) or (old.serial if old else None)
    return Switch(
        cells["name"], cells["fabric"], cells["rack"], platform, address, plane, pods, serial
    )


def _pods(cell: str, known: Mapping[str, str]) -> tuple[str, ...]:
    if cell in known:
        return (cell,)
    pods: set[str] = set()
    for word in _POD.findall(cell):
        if ranges.size_of(word) > len(known):
            raise ValueError(f"pod: {word} stands for more pods than there are. Correct it.")
        pods.update(ranges.expand(word))
    if unknown := min(pods - known.keys(), default=None):
        hint = suggest(unknown, known) if known else "Import its trays first."
        raise ValueError(f"pod: no pod is named {unknown!r}. {hint}")
    return tuple(sorted(pods))


def _clashes(switches: Mapping[str, Switch], fabrics: set[str]) -> Iterator[tuple[str, str]]:
    """Yield each address or serial number that is used twice, and each name spelt two ways."""
    serials = Counter(switch.serial for switch in switches.values())
    owners: dict[str, str] = {}
    spellings = {("fabric", folded(fabric)): fabric for fabric in fabrics}
    for name, switch in switches.items():
        if switch.serial and serials[switch.serial] > 1:
            yield name, f"serial: {switch.serial} is another switch's too. Correct it."
        if switch.os and switch.platform != "command":
            url = switch_url(switch.os, switch.platform)
            if (owner := owners.setdefault(url, name)) != name:
                yield name, f"os: {switch.os} belongs to {owner} too. Give each switch its own."
        for column, scope in (("fabric", ""), ("name", ""), ("plane", f"{switch.fabric}\0")):
            value = getattr(switch, column) or ""
            if (twin := spellings.setdefault((column, folded(scope + value)), value)) != value:
                text = f"{value!r} differs only in case or spacing from {twin!r}"
                yield name, f"{column}: {text}. Spell them alike."


def apply_switches(session: Session, changes: SwitchChanges, by: str) -> None:
    """Write an import's changes to switches. Their pods must have been stored."""
    changed = changes.added + [new for _, new in changes.updated]
    fabrics = {switch.fabric for switch in changed} - set(session.scalars(select(FabricRow.name)))
    known = set(session.scalars(select(SwitchRow.name))) if changed else set()
    for name in changes.other_hardware:
        forget_switch_hardware(session, session.get_one(SwitchRow, name), by)
    session.flush()
    rows = [_row(switch) for switch in changed]
    for switch in (switch for switch in changed if switch.name in known):
        session.execute(delete(LeafPodRow).filter_by(switch=switch.name))
    for statement, values in (
        (insert(FabricRow), [{"name": name} for name in fabrics]),
        (insert(SwitchRow), [r | {"added_at": utc_now()} for r in rows if r["name"] not in known]),
        (update(SwitchRow), [row for row in rows if row["name"] in known]),
        (insert(LeafPodRow), [{"switch": s.name, "pod": pod} for s in changed for pod in s.pods]),
    ):
        if values:
            session.execute(statement, values)
    for old, new in changes.updated:
        if _place(old) != _place(replace(new, pods=old.pods)):
            row = session.get_one(SwitchRow, new.name)
            row.baseline, row.most_links, row.most_sessions = None, 0, 0
    retire_switches(session, (switch.name for switch in changes.retired), by)


def _row(switch: Switch) -> dict[str, object]:
    columns = ("name", "fabric", "rack", "platform", "os", "plane", "serial")
    return {name: getattr(switch, name) for name in columns} | {"retired_at": None}


def retire_switches(session: Session, names: Iterable[str], by: str) -> None:
    """Take switches out of the inventory. The rest of their fabrics then have fewer links."""
    fabrics = set()
    for row in (session.get_one(SwitchRow, name) for name in names):
        refuse_if_switch_is_claimed(row)
        forget_switch_hardware(session, row, by)
        row.retired_at, row.excluded, row.baseline = utc_now(), None, None
        session.execute(delete(LeafPodRow).filter_by(switch=row.name))
        fabrics.add(row.fabric)
    if fabrics:
        rest = update(SwitchRow).where(SwitchRow.fabric.in_(fabrics))
        session.execute(rest.values(most_links=0, most_sessions=0))


def refuse_if_switch_is_claimed(row: SwitchRow) -> None:
    if row.claimed_by:
        raise Conflict(
            f"Rollout {row.claimed_by} is working on {row.name}. Try again when it is done."
        )
