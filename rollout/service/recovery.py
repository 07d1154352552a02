"""Compares the database with Temporal, the scheduler and the devices, and recovers it."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import select

from rollout.control.operations.recovery import adopt_scanned_baselines, recover
from rollout.control.plans.recovery import (
    Outside,
    RecoveryPlan,
    devices_to_read,
    moves_to_assume,
    plan_recovery,
)
from rollout.control.state.rollout import live_rollouts
from rollout.db.tables import PodRow, RolloutRow
from rollout.devices.drivers.scanning import scan
from rollout.devices.errors import DeviceError
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Device
from rollout.model.documents.site import Recovery
from rollout.model.observations import Observation
from rollout.runtime.connections import open_runtime
from rollout.runtime.scan import read_fleet
from rollout.service.confirmation import confirm
from rollout.service.context import Context
from workflows.client import read_memos, terminate_workflows

_AT_ONCE = 128  # as in a scan


async def run_recovery(
    context: Context,
    bundle: str | None,
    ask_first: bool,
    if_revision: int | None,
    reason: str | None,
) -> Recovery:
    """Plan a recovery, and carry it out unless it must be confirmed first."""
    client, operator = await context.temporal(), context.operator(reason)
    snapshot, unknown = await context.snapshot_and_unknown_holds()
    outside = Outside(snapshot, unknown, await read_memos(client), snapshot.marked_stops)
    if forgotten_moves := await context.read(moves_to_assume, outside):
        snapshot = await context.snapshot(forgotten_moves=forgotten_moves)
        outside = replace(outside, snapshot=snapshot)
    seen = await _read_devices(context, await context.read(devices_to_read, outside))
    plan = await context.read(plan_recovery, outside, seen, bundle)
    found = _document(plan)
    if not (plan.evidence or plan.unfinished):
        return found
    # The evidence and the trays' power may change from one look to the next, and harm nothing.
    agreed = found.model_dump_json(exclude={"out_of_date", "powered_off"})
    confirm("Take this over?", found, agreed, ask_first, if_revision)
    found.rollouts = await context.write(recover, plan, snapshot, context.home, operator)
    stored = await context.read(lambda session: set(session.scalars(select(RolloutRow.id))))
    for forgotten in plan.forgotten.keys() - stored:
        await terminate_workflows(client, forgotten, operator.describe("recovered"))
    await context.wake_all()
    if plan.evidence:
        async with context.runtime() as runtime:
            await read_fleet(runtime, (), operator)
        live = await context.read(lambda session: [r.row.bundle for r in live_rollouts(session)])
        await context.write(adopt_scanned_baselines, {*plan.forgotten.values(), *live})
    return found


async def _read_devices(context: Context, devices: list[Device]) -> dict[str, Observation]:
    """Read the devices that answer. One may be in the middle of a power cycle."""
    platforms = await context.read(stored_platforms)
    platform_of = await context.read(
        lambda session: dict(session.execute(select(PodRow.name, PodRow.platform)).all())
    )
    seen, queue = {}, iter(devices)
    async with open_runtime(context.home, context.database) as runtime:

        async def read() -> None:
            for device in queue:
                with suppress(DeviceError):
                    platform = platforms[platform_of[device.pod]]
                    seen[device.name], _ = await scan(runtime.access, device, platform)

        await asyncio.gather(*(read() for _ in range(_AT_ONCE)))
    return seen


def _document(plan: RecoveryPlan) -> Recovery:
    return Recovery(
        out_of_date=plan.evidence,
        halt=plan.orders.halt,
        bans=plan.orders.bans,
        aborts=plan.aborted,
        exclusions=sorted(plan.orders.excluded),
        handoffs=sorted(plan.orders.handed_off),
        pins=[" ".join(each.selectors) for each in plan.orders.restrictions if not each.name],
        freezes=[each.name for each in plan.orders.restrictions if each.name],
        pods={work.pod: work.goal for work in plan.unfinished if work.tray is None},
        trays={work.tray.name: work.goal for work in plan.unfinished if work.tray},
        reserved=sorted(plan.reserved),
        replicas=[f"{each.job}/{each.replica}" for each in plan.stopped],
        assumed=plan.assumed,
        powered_off=plan.powered_off,
        left=plan.left,
    )
