"""Checks everything that a rollout will need, and changes nothing that one uses."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import zip_longest
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from rollout.control.operations.scans import switches_to_scan
from rollout.control.plans.recovery import Outside, why_out_of_date
from rollout.control.state import workers
from rollout.control.state.halts import halt_in_force
from rollout.control.state.holds import compare_holds
from rollout.control.state.memos import Memo
from rollout.control.state.rollout import live_rollouts
from rollout.db.database import SCHEMA_REVISION, Database
from rollout.db.tables import PodRow
from rollout.devices.drivers.ethernet.connect import read_switches
from rollout.devices.drivers.scanning import blocking_problem, scan
from rollout.devices.errors import DeviceError
from rollout.inventory.bundles import catalogue
from rollout.inventory.devices import devices_of, fabric_names
from rollout.inventory.layout import layout_of
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Device
from rollout.model.documents.site import Check
from rollout.model.errors import InputError
from rollout.model.ethernet import Switch
from rollout.model.states import HoldPurpose, PauseCause
from rollout.model.text import count, some
from rollout.runtime.connections import Runtime, open_runtime
from rollout.schedulers.base import SchedulerError
from rollout.service.context import Context
from workflows.client import address_of, connect, is_running, read_memos, workers_polling
from workflows.contracts import CONTROL_QUEUE, RolloutRef, fabric_queue

T = TypeVar("T")

# Seconds. Workers hold the write lock for far less, so a longer wait means that rollouts are held
# up.
_LOCK_WAIT = 10.0


class Doctor:
    """Runs the checks of `rollout doctor`."""

    def __init__(self, context: Context, bmcs: int) -> None:
        self._context, self._home = context, context.home
        self._bmcs = bmcs
        self._checks: list[Check] = []
        self._memos: list[Memo] = []

    async def examine(self) -> list[Check]:
        """Run the checks in order. One that depends on a failed check is left out."""
        has_database = await self._check("database", self._open_database)
        if await self._check("temporal", self._connect) and has_database:
            await self._check("workers", self._workers)
            await self._check("rollouts", self._rollouts)
        if has_database:
            async with open_runtime(self._home, self._database) as runtime:
                if await self._check("scheduler", lambda: self._scheduler(runtime)):
                    await self._check_scheduler_settings(runtime)
                    await self._check("holds", self._holds)
                if await self._check("logins and images", lambda: self._logins_and_images(runtime)):
                    await self._check_hardware(runtime)
            self._database.engine.dispose()
        return self._checks

    async def _check(self, name: str, probe: Callable[[], Awaitable[str]]) -> bool:
        try:
            self._checks.append(Check(check=name, ok=True, detail=await probe()))
        except (InputError, SchedulerError, DBAPIError) as error:
            detail = str(getattr(error, "orig", error))
            self._checks.append(Check(check=name, ok=False, detail=detail))
        return self._checks[-1].ok

    async def _open_database(self) -> str:
        url = self._home.database_url
        is_missing = (
            not self._home.site.database and not (self._home.path / "inventory.db").exists()
        )
        if is_missing or Database(url).revision() is None:
            raise InputError("It has no schema. Run `rollout db upgrade`.")
        self._database = Database.open(url)
        await self._context.run(self._try_a_write)
        halted = await self._database.run_read(halt_in_force)
        return f"{self._database.engine.dialect.name}, schema {SCHEMA_REVISION}" + (
            f"; everything is {halted}" if halted else ""
        )

    def _try_a_write(self) -> None:
        """Raise unless the database takes a write. It leaves no trace."""
        if full := self._database.full_disk():
            raise InputError(f"{self._database.engine.url}: {full}.")
        with self._database.write(wait=_LOCK_WAIT) as session:
            workers.report(session, "doctor", (), None)
            session.flush()
            workers.sign_off(session, "doctor")

    async def _rollouts(self) -> str:
        """Raise InputError if nothing drives a live rollout, or a fault at the site stops it."""
        problems, live = [], await self._database.run_read(live_rollouts)
        for row in (rollout.row for rollout in live):
            stalled = await self._database.run_read(workers.why_stalled, row)
            if not await is_running(self._client, RolloutRef(row.id, row.bundle).workflow_id):
                stalled = stalled or "it has no workflow, until a worker starts one"
            if stalled:
                problems.append(f"nothing drives {row.id}: {stalled}")
            elif row.site_fault or row.pause_cause is PauseCause.SITE:
                problems.append(f"{row.id} admits nothing: {row.site_fault or row.reason}")
        if problems := [
            *problems,
            *filter(None, [await self._database.run_read(workers.settings_problem)]),
        ]:
            raise InputError(some(problems, 3))
        return f"{len(live):,} under way"

    async def _holds(self) -> str:
        """Raise InputError if the database is out of date, or we have left a tray powered off."""
        snapshot, unknown = await self._context.snapshot_and_unknown_holds()
        outside = Outside(snapshot, unknown, self._memos)
        if evidence := await self._database.run_read(why_out_of_date, outside):
            raise InputError(f"The database is out of date: {evidence}. Run `rollout recover`.")
        holds = await self._database.run_read(compare_holds, snapshot, unknown)
        left_behind = [hold for hold in holds if hold.purpose is HoldPurpose.UNHEALTHY]
        if free := [hold.node for hold in left_behind if not hold.in_scheduler]:
            raise InputError(
                f"Our hold on the unhealthy {some(free)} has been lifted. Run `rollout repair`."
            )
        off = [hold.node for hold in left_behind if hold.powered_off]
        return (
            f"{count(len(holds), 'node')} held"
            + f"; we have left {some(off)} powered off" * bool(off)
        )

    async def _connect(self) -> str:
        self._client = await connect(self._home)
        self._memos = await read_memos(self._client)
        return address_of(self._client)

    async def _workers(self) -> str:
        fabrics = await self._database.run_read(fabric_names)
        queues = {"decisions": CONTROL_QUEUE} | {f"fabric {f}": fabric_queue(f) for f in fabrics}
        pollers = {
            what: await workers_polling(self._client, queue) for what, queue in queues.items()
        }
        if unserved := [what for what, workers in pollers.items() if not workers]:
            raise InputError(f"No worker serves {some(unserved)}. Run `rollout worker`.")
        return f"{count(len(pollers['decisions']), 'worker')}, for {count(len(fabrics), 'fabric')}"

    async def _scheduler(self, runtime: Runtime) -> str:
        snapshot = await runtime.scheduler().client.state()
        layout = await self._database.run_read(layout_of)
        known = layout.pod_of.keys() if snapshot.nodes is None else snapshot.nodes
        if unknown := sorted(layout.pod_of.keys() - known - layout.excluded):
            raise InputError(f"It has no node {some(unknown)}. Correct `node` in the inventory.")
        movable = sum(job.movable for job in snapshot.jobs)
        jobs = f"{count(len(snapshot.jobs), 'job')}, {movable:,} movable"
        nodes = f"{count(len(snapshot.holds), 'node')} held, {len(snapshot.down):,} down"
        return f"{self._home.scheduler.kind}: {jobs}; {nodes}"

    async def _check_scheduler_settings(self, runtime: Runtime) -> None:
        nodes = list((await self._database.run_read(layout_of)).pod_of)
        try:
            self._checks += await runtime.scheduler().client.check_settings(nodes)
        except SchedulerError as error:
            self._checks.append(Check(check="scheduler settings", ok=False, detail=str(error)))

    async def _logins_and_images(self, runtime: Runtime) -> str:
        bundles = (await self._database.run_read(catalogue)).bundles.values()
        images = [image for bundle in bundles for image in bundle.images]
        await asyncio.to_thread(runtime.check, images)
        files = {image.sha256 for image in images}
        return f"{count(len(files), 'image')} intact in {self._home.images}"

    async def _check_hardware(self, runtime: Runtime) -> None:
        switches = await self._database.run_read(switches_to_scan, None)
        if not switches or (await self._database.run_read(layout_of)).trays:
            await self._check("devices", lambda: self._devices(runtime))
        if switches:
            await self._check("switches", lambda: self._switches(runtime, switches))

    async def _switches(
        self, runtime: Runtime, switches: list[tuple[Switch, dict[str, str]]]
    ) -> str:
        """Read a sample of the Ethernet switches, and raise InputError if any can't be read."""
        groups: dict[tuple[object, ...], list[tuple[Switch, dict[str, str]]]] = {}
        for switch, pins in switches:
            groups.setdefault((switch.platform, bool(switch.plane)), []).append((switch, pins))
        found = await read_switches(runtime.access, self._sample(groups.values()))
        if failed := [f"{name}: {why}" for name, why in found.items() if isinstance(why, str)]:
            raise InputError(f"{len(failed)} of {len(found)} can't be read: {some(failed, 2)}")
        return f"{len(found)} read"

    def _sample(self, groups: Iterable[list[T]]) -> list[T]:
        """Take members from each group in turn, spread evenly within each."""
        spread = (each[:: max(len(each) // self._bmcs, 1)] for each in groups)
        return [one for rank in zip_longest(*spread) for one in rank if one][: self._bmcs]

    async def _devices(self, runtime: Runtime) -> str:
        """Read a sample of the devices, and raise InputError if any can't be read or upgraded."""
        with self._database.read() as session:
            platforms = stored_platforms(session) | self._home.platforms
            groups: dict[tuple[str, ...], list[Device]] = {}
            pools = {
                name: (fabric, platform)
                for name, fabric, platform in session.execute(
                    select(PodRow.name, PodRow.fabric, PodRow.platform)
                )
            }
            for device in devices_of(session, list(pools)):
                if device.excluded is None:
                    groups.setdefault((*pools[device.pod], device.kind), []).append(device)
        if not groups:
            raise InputError("The inventory is empty. Run `rollout inventory import FILE`.")
        sample = self._sample(groups.values())

        async def problem_of(device: Device) -> str | None:
            access, platform = runtime.access, platforms[pools[device.pod][1]]
            try:
                seen, os_trouble = await scan(access, device, platform)
                why = os_trouble or blocking_problem(access, device, platform, seen)
            except DeviceError as failure:
                why = failure
            return f"{device.name}: {why}" if why else None

        if failed := list(filter(None, await asyncio.gather(*map(problem_of, sample)))):
            raise InputError(
                f"{len(failed)} of {len(sample)} can't be read or upgraded: {some(failed, 2)}"
            )
        return f"{len(sample)} read"
