"""Manages the list of devices, and reads the firmware that they run."""

import asyncio
import builtins
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.operations.inventory_edits import follow_edit
from rollout.control.state.switches import skip_switches
from rollout.db.command_log import Operator
from rollout.files.listing import Listing
from rollout.files.problems import Problems
from rollout.files.sources import is_address, read_devices
from rollout.inventory import devices, importer, retiring
from rollout.inventory.as_of import devices_as_of, select_listed
from rollout.inventory.drift import find_drift
from rollout.inventory.entries import stored_entries
from rollout.inventory.firmware import firmware_history
from rollout.inventory.in_use import sent_in_flight
from rollout.inventory.selectors import select_devices
from rollout.inventory.switch_import import refuse_if_switch_is_claimed, retire_switches
from rollout.inventory.switch_records import (
    as_listed,
    export_switches,
    list_switches,
    switch_history,
)
from rollout.inventory.switches import find_switch, forget_switch_hardware, listed_switches
from rollout.inventory.versions import find_versions
from rollout.model.device import EMPTY_SLOT
from rollout.model.documents.inventory import (
    Drift,
    Exclusion,
    ExportedDevice,
    FirmwareChange,
    Imported,
    ImportPreview,
    InventoryDevice,
    PastDevice,
    Replaced,
    Retired,
    Scanned,
    Versions,
)
from rollout.model.errors import Conflict, Invalid
from rollout.model.platform import Kind
from rollout.model.probe_report import ProbeReport
from rollout.model.text import some
from rollout.service.arguments import parsed, require_time_zones
from rollout.service.calling import Calling
from rollout.service.confirmation import confirm
from rollout.service.resource import Resource, use_case


class Inventory(Resource[Calling]):
    name = "inventory"

    @use_case
    async def import_file(
        self,
        source: str | Path,
        *,
        netbox: str | Path | None = None,
        topology: str | Path | None = None,
        sheet: str | None = None,
        fetched_from: str | None = None,
        retire_unlisted: bool = False,
        dry_run: bool = False,
        reason: str | None = None,
    ) -> Imported | ImportPreview:
        """Add or update devices from CSV, TSV, .xlsx or NetBox: all of them, or none.

        With a `netbox` mapping, `source` is NetBox's address or its export. `topology` is Slurm's
        file, from which the pods are taken. A dry run returns the changes and makes none.
        `fetched_from` says that `source` holds what a remote caller has read from that NetBox.
        """
        context, platforms, place = self._context, self._context.home.platforms, str(source)
        mapping, blocks = (Path(file) if file else None for file in (netbox, topology))
        # Fetching from NetBox runs an event loop of its own, and so needs its own thread.
        run = asyncio.to_thread if is_address(place) else context.run
        listing = await run(read_devices, place, mapping, blocks, sheet, fetched_from)

        def compare_and_apply(session: Session) -> Imported | ImportPreview:
            found = importer.compare(session, listing, platforms, retire_unlisted)
            warnings = listing.problems.warnings
            swapped = found.other_hardware + found.switches.other_hardware
            summary = found.counts | {"other_hardware": swapped, "warnings": warnings}
            if dry_run:
                return ImportPreview.model_validate(summary | {"changes": found.changes()})
            operator = context.operator(reason)
            holds = importer.apply(session, found, platforms, operator)
            is_file = not (fetched_from or is_address(place))
            subject = Path(place).name if is_file else str(listing.problems.source)
            operator.record(session, "inventory import", subject)
            skipped = follow_edit(session, found.reshaped, operator)
            skipped |= _skip_switches(session, found.switches.moved, operator)
            return Imported.model_validate(summary | {"holds_left": holds, "skipped": skipped})

        return await (context.read if dry_run else context.write)(compare_and_apply)

    @use_case
    async def export(self, *, select: Sequence[str] = ()) -> list[ExportedDevice]:
        """Return the devices with the columns that `import_file` reads, and their versions."""

        def export(session: Session) -> builtins.list[ExportedDevice]:
            chosen = select_devices(session, select)
            return devices.export_devices(session, chosen) + export_switches(
                session, chosen.switches
            )

        return await self._context.read(export)

    @use_case
    async def retire(
        self,
        names: Sequence[str] = (),
        *,
        select: Sequence[str] = (),
        ask_first: bool = False,
        if_revision: int | None = None,
        reason: str | None = None,
    ) -> Retired:
        """Take the named or the selected devices out of the inventory."""
        names = [names] if isinstance(names, str) else names
        if bool(names) == bool(select):
            raise Invalid(
                "Either name the devices to retire, or whole pods with --select pod=NAME."
            )
        select = [select] if isinstance(select, str) else select
        if select and all(each.partition("=")[0].endswith("!") for each in select):
            raise Invalid(
                f"--select {select[0]} alone would retire everything else. "
                "Add a --select that says what to retire."
            )
        operator = self._context.operator(reason)

        def retire(session: Session) -> Retired:
            switches = [name for name in names if find_switch(session, name)]
            going = [devices.find_device(session, n).name for n in names if n not in switches]
            if select:
                chosen = select_devices(session, select)
                in_pods = devices.devices_of(session, chosen.pods)
                going += [device.name for device in in_pods if chosen.has(device.name)]
                # A leaf goes with its pods only if all of them do.
                whole = set(chosen.pods) if chosen.devices is None else set()
                switches += [
                    name
                    for name, switch in listed_switches(session, chosen.switches).items()
                    if whole.issuperset(switch.pods) or whole.isdisjoint(switch.pods)
                ]
            every = going + switches
            confirm(f"Retire {some(every)}?", None, every, ask_first, if_revision)
            retired = retiring.retire(session, going, operator)
            pods = {
                devices.find_device(session, n, even_if_retired=True).pod for n in retired.removed
            }
            retired.skipped = follow_edit(
                session, dict.fromkeys(pods, "its devices changed"), operator
            )
            retire_switches(session, switches, operator.name)
            retired.removed += switches
            retired.skipped |= _skip_switches(session, switches, operator)
            operator.record(session, "inventory retire", " ".join([*names, *select]))
            return retired

        return await self._context.write(retire)

    @use_case
    async def replace(
        self,
        device: str,
        *,
        serial: str | None = None,
        bmc: str | None = None,
        reason: str | None = None,
    ) -> Replaced:
        """Record that a slot has other hardware. By default, the next scan reads its serial."""
        if bmc:
            self._context.principal.authorize("inventory.replace(address)")
        platforms, operator = self._context.home.platforms, self._context.operator(reason)

        def replace(session: Session) -> Replaced:
            if switch := find_switch(session, device):
                refuse_if_switch_is_claimed(switch)
                forget_switch_hardware(session, switch, operator.name)
                entry = as_listed(listed_switches(session, [device])[device])
            else:
                retiring.replace_hardware(session, device, operator)
                session.flush()
                entry = stored_entries(session)[device]._asdict()
            cells = {column: str(value or "") for column, value in entry.items()}
            cells |= {"serial": (serial or "").strip(), "bmc": bmc or cells["bmc"]}
            # As a one-row import, so that the new values get the same checks.
            listing = Listing([(1, cells)], Problems(device, lambda _: device))
            found = importer.compare(session, listing, platforms, retire_unlisted=False)
            importer.apply(session, found, platforms, operator)
            operator.record(session, "inventory replace", device)
            return Replaced(name=device, serial=cells["serial"] or None, bmc=cells["bmc"])

        return await self._context.write(replace)

    @use_case
    async def exclude(self, device: str, *, reason: str | None = None) -> Exclusion:
        """Keep rollouts off a device. A tray is left behind, and a switch blocks its pod."""
        return await self._context.write(self._set_exclusion, device, True, reason)

    @use_case
    async def include(self, device: str, *, reason: str | None = None) -> Exclusion:
        """Lift a device's exclusion."""
        return await self._context.write(self._set_exclusion, device, False, reason)

    def _set_exclusion(
        self, session: Session, device: str, excluded: bool, reason: str | None
    ) -> Exclusion:
        row = find_switch(session, device) or devices.find_device(session, device)
        operator = self._context.operator(reason)
        if row.excluded == EMPTY_SLOT:
            raise Conflict(f"{device} has no hardware. Run `rollout inventory replace` on it.")
        row.excluded = (operator.reason or f"by {operator.name}") if excluded else None
        operator.record(session, "inventory exclude" + ("" if excluded else " --lift"), device)
        sent = sent_in_flight(session, device) if excluded else []
        return Exclusion(name=device, excluded=row.excluded, already_sent=sent)

    @use_case
    async def scan(
        self,
        *,
        select: Sequence[str] = (),
        repin: bool = False,
        retry_logins: bool = False,
        on_progress: Callable[[int, int], None] | None = None,
        reason: str | None = None,
    ) -> Scanned:
        """Read each device's serial number, versions and abilities into the inventory.

        `repin` trusts the certificates and host keys seen now. `on_progress` is given how many
        devices have been read, and the total. `retry_logins` sends logins that devices have
        refused. A tray that was replaced, or that differs from the rest of its pod, is held.
        """
        from rollout.runtime.refused_logins import allow_one_more_try
        from rollout.runtime.scan import scan_fleet  # which loads the device drivers

        if repin:
            self._context.principal.authorize("inventory.scan(repin)")
        operator = self._context.operator(reason)
        if retry_logins:
            selection = await self._context.read(select_devices, select)
            await self._context.write(allow_one_more_try, selection)
        async with self._context.runtime() as runtime:
            return await scan_fleet(runtime, select, operator, repin, on_progress)

    @use_case
    async def probe(
        self,
        device: str,
        *,
        platform: str | None = None,
        kind: str | None = None,
        on_capture: Callable[[dict[str, Any]], None] | None = None,
    ) -> ProbeReport:
        """Read one controller, by its name or its address, and say how it would be upgraded.

        It changes nothing. `on_capture` is given the device's anonymised replies, by URI.
        """
        from rollout.service.probe import probe_device  # which loads the device drivers

        its_kind = parsed("--kind", kind, Kind) if kind else None
        return await probe_device(self._context, device, platform, its_kind, on_capture)

    @use_case
    async def as_of(
        self,
        moment: datetime | None = None,
        *,
        serial: str | None = None,
        select: Sequence[str] = (),
    ) -> list[PastDevice]:
        """Return the devices and their versions as they were at a moment, by default now."""
        require_time_zones(moment=moment)
        found = await self._context.read(devices_as_of, moment or utc_now(), serial)
        return [PastDevice(**device) for device in select_listed(found, select)]

    @use_case
    async def versions(
        self,
        *,
        component: str | None = None,
        version: str | None = None,
        as_of: datetime | None = None,
        select: Sequence[str] = (),
    ) -> Versions:
        """Return which devices run which versions, by the last scan or as of an earlier moment.

        `component` is a glob. Devices that may run `version` unseen are returned as `unknown`.
        """
        require_time_zones(as_of=as_of)
        for option, given in (("--component", component), ("--version", version)):
            if given is not None and not given.strip():
                raise Invalid(f"{option} is empty. Give it a value, or leave it out.")
        return await self._context.read(find_versions, select, component, version, as_of)

    @use_case
    async def drift(self, bundle: str | None = None, *, select: Sequence[str] = ()) -> Drift:
        """Compare the last scan with a bundle, or else with each pod's baseline and targets."""
        return await self._context.read(
            lambda session: find_drift(session, select_devices(session, select), bundle)
        )

    @use_case
    async def history(self, device: str) -> list[FirmwareChange]:
        """Return every version that a device has been seen with, and who changed it."""
        if await self._context.read(find_switch, device, even_if_retired=True):
            return await self._context.read(switch_history, device)
        await self._context.read(devices.find_device, device, even_if_retired=True)
        return await self._context.read(firmware_history, device)

    @use_case
    async def list(self, *, select: Sequence[str] = ()) -> list[InventoryDevice]:
        """Return the devices, with the versions that they were last seen with."""

        def find(session: Session) -> builtins.list[InventoryDevice]:
            chosen = select_devices(session, select)
            return devices.list_devices(session, chosen) + list_switches(session, chosen.switches)

        return await self._context.read(find)


def _skip_switches(session: Session, names: Sequence[str], operator: Operator) -> dict[str, str]:
    why = f"it moved or left after this was planned ({operator.describe('edited')})"
    return skip_switches(session, set(names), why)
