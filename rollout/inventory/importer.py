"""Importing devices from CSV: all of them or none."""

from collections import Counter, defaultdict
from dataclasses import dataclass, fields
from pathlib import Path

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from rollout.files.table import read_rows
from rollout.inventory.devices import forget_hardware
from rollout.inventory.platforms import store_platforms
from rollout.inventory.tables import (
    ClaimRow,
    DeviceRow,
    FabricRow,
    HoldRow,
    PodRow,
    RackRow,
    RolloutRow,
)
from rollout.model.device import OsAddress, base_url
from rollout.model.errors import InputError, suggest
from rollout.model.platform import Kind, Platform
from rollout.model.text import count
from rollout.model.values import check_name

_REQUIRED = ("fabric", "pod", "rack", "name", "kind", "platform", "bmc")
_OPTIONAL = ("node", "os", "serial")
_MOST_PROBLEMS_SHOWN = 50


@dataclass(frozen=True, slots=True)
class _Entry:
    name: str
    fabric: str
    pod: str
    rack: str
    kind: Kind
    bmc: str
    node: str | None
    os: str | None
    serial: str | None
    platform: str


_DEVICE_COLUMNS = [field.name for field in fields(_Entry) if field.name != "platform"]


@dataclass(frozen=True)
class Imported:
    added: int
    updated: int
    unchanged: int
    pods: int


def import_devices(session: Session, path: Path, platforms: dict[str, Platform]) -> Imported:
    """Devices are matched by name. Those that the file doesn't list stay as they are."""
    stored = select(*(getattr(DeviceRow, c) for c in _DEVICE_COLUMNS), PodRow.platform).join(PodRow)
    before = {row["name"]: _Entry(**row) for row in session.execute(stored).mappings()}
    entries: dict[str, _Entry] = {}
    lines: dict[str, int] = {}
    problems: list[tuple[int, str]] = []
    for line, cells in read_rows(path, _REQUIRED, _OPTIONAL):
        name = cells["name"]
        try:
            if name in lines:
                raise ValueError(f"name: {name} is on line {lines[name]} too. List it once.")
            entries[name] = _entry(cells, before.get(name), platforms)
            lines[name] = line
        except ValueError as error:
            problems.append((line, str(error)))
    if not entries and not problems:
        raise InputError(f"{path}: it lists no devices. Add a row for each.")
    changed = [entry for name, entry in entries.items() if entry != before.get(name)]
    # A bad row would make its pod look short of trays as well.
    problems = problems or [
        *_used_twice(before | entries, lines),
        *_misshapen_pods(before, entries, lines, platforms),
        *_in_use(session, changed, before, lines),
    ]
    if problems:
        shown = [f"{path}:{line}: {text}" for line, text in sorted(problems)[:_MOST_PROBLEMS_SHOWN]]
        raise InputError(
            "\n".join([*shown, f"{count(len(problems), 'problem')}; nothing imported."])
        )

    store_platforms(session, platforms)
    _store(session, changed, before)
    added = sum(entry.name not in before for entry in changed)
    pods = len({entry.pod for entry in entries.values()})
    return Imported(added, len(changed) - added, len(entries) - len(changed), pods)


def _entry(cells: dict[str, str], old: _Entry | None, platforms: dict[str, Platform]) -> _Entry:
    for column, value in cells.items():
        try:
            if column == "bmc" and value:
                base_url(value)
            elif column == "os" and value:
                OsAddress.parse(value)
            elif value:
                check_name(value)
            elif column in _REQUIRED:
                raise ValueError("it is empty. Fill it in.")
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None
    try:
        kind = Kind(cells["kind"].lower())
    except ValueError:
        raise ValueError(
            f"kind: unknown {cells['kind']!r}. {suggest(cells['kind'], Kind)}"
        ) from None
    platform = cells["platform"] if cells["platform"] in platforms else cells["platform"].lower()
    if platform not in platforms:
        raise ValueError(f"platform: unknown {cells['platform']!r}. {suggest(platform, platforms)}")
    node = cells.get("node", old and old.node) or cells["name"]
    return _Entry(
        name=cells["name"],
        fabric=cells["fabric"],
        pod=cells["pod"],
        rack=cells["rack"],
        kind=kind,
        bmc=cells["bmc"],
        node=node if kind is Kind.COMPUTE else None,
        os=cells.get("os", old.os if old else None) or None,
        serial=cells.get("serial") or (old.serial if old else None),
        platform=platform,
    )


def _used_twice(devices: dict[str, _Entry], lines: dict[str, int]) -> list[tuple[int, str]]:
    problems = []
    owners: dict[tuple[str, str], str] = {}
    for entry in sorted(devices.values(), key=lambda entry: lines.get(entry.name, 0)):
        for column, value in (("bmc", base_url(entry.bmc)), ("node", entry.node), ("os", entry.os)):
            if value and (owner := owners.setdefault((column, value), entry.name)) != entry.name:
                text = f"{column}: {value} belongs to {owner} too. Give each device its own."
                problems.append((lines.get(entry.name, 1), text))
    return problems


def _misshapen_pods(
    before: dict[str, _Entry],
    entries: dict[str, _Entry],
    lines: dict[str, int],
    platforms: dict[str, Platform],
) -> list[tuple[int, str]]:
    first_line: dict[str, int] = {}
    for name, entry in entries.items():
        first_line.setdefault(entry.pod, lines[name])
        first_line.setdefault(before.get(name, entry).pod, lines[name])
    members: dict[str, list[_Entry]] = defaultdict(list)
    for entry in (before | entries).values():
        if entry.pod in first_line:
            members[entry.pod].append(entry)

    problems = []
    for pod, devices in members.items():
        usual = Counter((d.fabric, d.platform) for d in devices).most_common(1)[0][0]
        if odd := next((d for d in devices if (d.fabric, d.platform) != usual), None):
            text = (
                f"{odd.name} is {odd.platform} in {odd.fabric}, but the rest of {pod} is "
                f"{usual[1]} in {usual[0]}. A pod has one platform and one fabric."
            )
            problems.append((lines.get(odd.name, first_line[pod]), text))
            continue
        kinds = Counter(device.kind for device in devices)
        for kind in (Kind.COMPUTE, Kind.SWITCH):
            if kinds[kind] != (wanted := platforms[usual[1]].trays(kind)):
                text = (
                    f"{pod} has {count(kinds[kind], f'{kind} tray')}, and a {usual[1]} pod has "
                    f"{wanted}. List every tray, dead ones too, or correct the pod or platform."
                )
                problems.append((first_line[pod], text))
    return problems


def _in_use(
    session: Session, changed: list[_Entry], before: dict[str, _Entry], lines: dict[str, int]
) -> list[tuple[int, str]]:
    claims = dict(session.execute(select(ClaimRow.pod, ClaimRow.rollout)).all())
    held = set(session.scalars(select(HoldRow.node)))
    live = session.scalar(select(RolloutRow.id).where(RolloutRow.ended_at.is_(None)))
    problems = []
    for entry in changed:
        old = before.get(entry.name, entry)
        if rollout := claims.get(entry.pod) or claims.get(old.pod):
            text = f"rollout {rollout} is working on the pod of {entry.name}. Pause it first."
            problems.append((lines[entry.name], text))
        elif live and (old.pod, old.fabric, old.platform) != (
            entry.pod,
            entry.fabric,
            entry.platform,
        ):
            text = f"{entry.name} can't change pod, fabric or platform until rollout {live} ends."
            problems.append((lines[entry.name], text))
        elif old.node in held and (old.node, old.pod) != (entry.node, entry.pod):
            text = (
                f"we hold the node {old.node}, so its name and pod can't change until it is free."
            )
            problems.append((lines[entry.name], text))
    return problems


def _store(session: Session, changed: list[_Entry], before: dict[str, _Entry]) -> None:
    fabrics = {entry.fabric for entry in changed} - set(session.scalars(select(FabricRow.name)))
    known_racks = {(f, name) for f, name in session.execute(select(RackRow.fabric, RackRow.name))}
    racks = {(entry.fabric, entry.rack) for entry in changed} - known_racks
    known_pods = set(session.scalars(select(PodRow.name)))
    pods = {e.pod: {"name": e.pod, "fabric": e.fabric, "platform": e.platform} for e in changed}
    rows = {e.name: {column: getattr(e, column) for column in _DEVICE_COLUMNS} for e in changed}
    for statement, values in (
        (insert(FabricRow), [{"name": name} for name in fabrics]),
        (insert(RackRow), [{"fabric": fabric, "name": name} for fabric, name in racks]),
        (insert(PodRow), [pod for name, pod in pods.items() if name not in known_pods]),
        (update(PodRow), [pod for name, pod in pods.items() if name in known_pods]),
        (update(DeviceRow), [row for name, row in rows.items() if name in before]),
    ):
        if values:
            session.execute(statement, values)
    if added := [row for name, row in rows.items() if name not in before]:
        session.connection().execute(insert(DeviceRow), added)  # in one batch, unlike the ORM
    for entry in changed:
        if before.get(entry.name, entry).serial not in (None, entry.serial):
            forget_hardware(session, session.get_one(DeviceRow, entry.name))
