"""Looks up devices and pods."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import fields
from functools import cache
from operator import attrgetter

from sqlalchemy import Text, cast, func, select
from sqlalchemy.orm import Session

from rollout.db.tables import IN_USE, ComponentRow, DeviceRow, PodRow, RolloutPodRow, SwitchRow
from rollout.inventory.discoveries import load_discoveries
from rollout.inventory.entries import stored_entries
from rollout.inventory.layout import at_least, layout_of
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.selectors import Selection
from rollout.inventory.switches import switch_fabrics
from rollout.model.device import Device
from rollout.model.documents.inventory import ExportedDevice, InventoryDevice
from rollout.model.errors import Conflict, NotFound, suggest
from rollout.model.states import PodStep
from rollout.model.text import command

_LISTED = (
    *(DeviceRow.name, DeviceRow.pod, DeviceRow.rack, DeviceRow.kind, DeviceRow.bmc, DeviceRow.node),
    *(DeviceRow.os, DeviceRow.serial, DeviceRow.manufacturer, DeviceRow.part_number),
    *(DeviceRow.excluded, DeviceRow.scanned_at),
)


def fabric_names(session: Session) -> Sequence[str]:
    return sorted({*layout_of(session).fabrics, *switch_fabrics(session)})


def gpus_of_pods(session: Session) -> dict[str, int]:
    platforms = stored_platforms(session)
    pods = session.execute(select(PodRow.name, PodRow.platform))
    return {name: platforms[platform].gpus for name, platform in pods}


def pods_in_inventory(session: Session) -> Set[str]:
    """Return the pods that have devices. A pod's row stays once they have all gone."""
    return layout_of(session).pools.keys()


def pods_of_nodes(session: Session) -> Mapping[str, str]:
    return layout_of(session).pod_of


def devices_of(session: Session, pods: Sequence[str], with_pins: bool = True) -> list[Device]:
    """Return these pods' devices. Pins are slow to load, and only a connection needs them."""
    names = [field.name for field in fields(Device) if with_pins or field.name != "pins"]
    query = select(*(getattr(DeviceRow, n) for n in names)).where(IN_USE).order_by(DeviceRow.name)
    session.flush()
    wanted = set(pods)
    rows = session.connection().execute(query.where(at_least(DeviceRow.pod, wanted))).all()
    found = load_discoveries(session, (row[-1] for row in rows))
    return [Device(*row[:-1], discovery=found.get(row[-1])) for row in rows if row[1] in wanted]  # type: ignore[misc]


def all_firmware(session: Session) -> Mapping[str, dict[str, str | None]]:
    """Return each device's versions, in order. Devices that have the same ones share them."""
    is_sqlite = session.connection().dialect.name == "sqlite"
    # The database makes one string for each device, because fetching every component is slow.
    as_object = func.json_group_object if is_sqlite else func.json_object_agg
    query = select(
        ComponentRow.device, cast(as_object(ComponentRow.name, ComponentRow.version), Text)
    )
    parse = cache(lambda versions: dict(sorted(json.loads(versions).items())))
    session.flush()
    rows = session.connection().execute(query.group_by(ComponentRow.device))
    return defaultdict(dict, ((device, parse(versions)) for device, versions in rows))


def list_devices(session: Session, selection: Selection) -> list[InventoryDevice]:
    firmware, wanted = all_firmware(session), set(selection.pods)
    pods = {pod.name: pod for pod in session.scalars(select(PodRow)) if pod.name in wanted}
    query = select(*_LISTED).where(IN_USE).order_by(DeviceRow.pod, DeviceRow.name)
    return [
        InventoryDevice(
            **device._asdict(),
            fabric=pod.fabric,
            platform=pod.platform,
            baseline=pod.baseline,
            layers=pod.layers,
            firmware=firmware[device.name],
        )
        for device in session.connection().execute(query).all()
        if (pod := pods.get(device.pod)) and selection.has(device.name)
    ]


def export_devices(session: Session, selection: Selection) -> list[ExportedDevice]:
    firmware, wanted = all_firmware(session), set(selection.pods)
    read_at = dict(session.execute(select(DeviceRow.name, DeviceRow.scanned_at)).all())
    return [
        ExportedDevice(
            **entry._asdict(),
            scanned_at=read_at[entry.name],
            firmware=firmware[entry.name],
        )
        for entry in sorted(
            stored_entries(session).values(), key=attrgetter("fabric", "pod", "name")
        )
        if entry.pod in wanted and selection.has(entry.name)
    ]


def check_fabrics(session: Session, names: Iterable[str]) -> None:
    """Raise NotFound for a `--fabric` that the inventory lacks."""
    known = fabric_names(session)
    for name in names:
        if name not in known:
            hint = suggest(name, known)
            raise NotFound(f"--fabric {name}: the inventory has no such fabric. {hint}")


def find_device(session: Session, name: str, even_if_retired: bool = False) -> DeviceRow:
    device = session.get(DeviceRow, name)
    if device is None and session.get(SwitchRow, name) is not None:
        raise Conflict(
            f"{name} is an Ethernet switch, and this is for trays. To bring it to a bundle, run "
            f"`{command('plan', 'BUNDLE', '--select', f'device={name}')}`."
        )
    if device is None:
        names = session.scalars(select(DeviceRow.name).union(select(SwitchRow.name)))
        raise NotFound(f"No device is named {name!r}. {suggest(name, names)}")
    if device.retired_at and not even_if_retired:
        raise Conflict(f"{name} is retired. Import it again to bring it back.")
    return device


def control_devices(session: Session, pod: str, bundle: str, most: int) -> list[Device]:
    """Return a few devices elsewhere in a pod's fabric, to show whether the network works.

    They are in pods that are in service, and that don't have the bundle if there are any such.
    """
    fabric = session.get_one(PodRow, pod).fabric
    busy = RolloutPodRow.step.in_((PodStep.OUT, PodStep.PATCHING, PodStep.FINISHING))
    others = session.execute(
        select(PodRow.name, PodRow.layers)
        .where(PodRow.fabric == fabric, PodRow.name != pod, PodRow.quarantined_by.is_(None))
        .where(PodRow.name.not_in(select(RolloutPodRow.pod).where(busy)))
        .where(select(DeviceRow.name).where(IN_USE, DeviceRow.pod == PodRow.name).exists())
        .order_by(PodRow.name)
    ).all()
    names = [name for name, layers in others if bundle not in layers] or [n for n, _ in others]
    controls = []
    for name in names[:: max(len(names) // most, 1)][:most]:
        devices = [device for device in devices_of(session, [name]) if device.excluded is None]
        controls += devices[:1] + devices[1:][-1:]  # two, in case one is simply dead
    return controls
