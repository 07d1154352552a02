"""Checks, confirms and starts the repair of one device or of many."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from rollout.control.operations import lifecycle
from rollout.control.operations.repairs import (
    Allowances,
    DeviceRepair,
    plan_repairs,
    start_repair,
)
from rollout.model.documents.rollouts import RepairPreview
from rollout.model.errors import Forbidden, Invalid
from rollout.model.plan import Plan
from rollout.model.status import Status
from rollout.model.text import some
from rollout.queries.status import rollout_status
from rollout.service.confirmation import confirm
from rollout.service.context import Context


@dataclass(frozen=True)
class RepairRequest:
    devices: Sequence[str]
    take_over: bool
    power_on: bool
    allow_mixed: bool
    override_freeze: bool
    reason: str | None


async def repair_devices(
    context: Context,
    request: RepairRequest,
    ask_first: bool,
    if_revision: int | None,
    on_preview: Callable[[RepairPreview], None] | None,
) -> list[Status]:
    """Start the repairs, and return each one's status. If any device is refused, start none."""
    from rollout.runtime.repair import check_repairs  # which loads the device drivers

    names = [request.devices] if isinstance(request.devices, str) else request.devices
    if not names:
        raise Invalid("Name the devices to repair.")
    operator, home = context.operator(request.reason), context.home
    if request.override_freeze:
        context.principal.authorize("rollouts.start(override_freeze)")
        if home.site.approvals.two_person:
            raise Forbidden(
                "The site has approvals.two_person, so whoever starts a repair can't override a "
                "freeze for it. Ask an approver to lift the freeze."
            )
    allow = Allowances(request.take_over, request.allow_mixed, other_hardware=True)
    snapshot = await context.snapshot()
    async with context.runtime() as runtime:
        checked, refused = await check_repairs(runtime, names, snapshot, allow)
    if errors := list(refused.values()):
        raise type(errors[0])("\n".join(dict.fromkeys(map(str, errors))))
    devices = [each.device for each in checked]
    repairs = await context.read(plan_repairs, devices, snapshot, home, request.power_on)
    for repair in repairs:
        await context.read(lifecycle.check_freezes, repair.plan, request.override_freeze, operator)
    await context.temporal()

    plan_of = {pod: repair.plan for repair in repairs for pod in repair.plan.devices}
    previews = [_preview(each, as_preview(plan_of[each.device.pod])) for each in checked]
    if any(preview.has_new_identity for preview in previews):
        context.principal.authorize("pods.repair(new identity)")
    agreed = [(_identity(each), plan_of[each.device.pod].mode) for each in checked]
    question = f"Repair {some([device.name for device in devices])}?"
    confirm(question, previews if previews[1:] else previews[0], agreed, ask_first, if_revision)
    for each in checked:
        if on_preview:
            on_preview(_preview(each, plan_of[each.device.pod]))

    def start(session: Session) -> None:
        for repair in repairs:
            start_repair(session, repair, checked, home.clock, operator)
            if request.override_freeze:
                lifecycle.override_freezes(session, repair.plan.id, operator)

    await context.write(start)
    for repair in repairs:
        await context.wake(repair.plan.id)
    return [await context.read(rollout_status, repair.plan.id) for repair in repairs]


def as_preview(plan: Plan) -> Plan:
    """Take the id off a plan that won't be stored. The confirmed call makes a fresh one."""
    return plan.model_copy(update={"id": "preview"})


def _identity(repair: DeviceRepair) -> object:
    seen = repair.observation
    return (
        seen.hardware,
        sorted(seen.pins.items()),
        sorted(repair.changes.items()),
        repair.takes_over,
    )


def _preview(repair: DeviceRepair, plan: Plan) -> RepairPreview:
    seen, trusted = repair.observation, repair.device.pins
    return RepairPreview(
        plan=plan,
        device=repair.device,
        serial=seen.hardware.serial,
        versions=dict(seen.versions),
        has_new_identity=any(trusted.get(name, pin) != pin for name, pin in seen.pins.items()),
        changes=repair.changes,
        takes_over=repair.takes_over,
    )
