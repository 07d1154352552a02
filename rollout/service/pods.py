"""Retries, skips, verifies, hands off or repairs one pod or device, during or after a rollout."""

from collections.abc import Callable, Sequence
from functools import partial

from sqlalchemy.orm import Session

from rollout.control.operations import pods
from rollout.control.operations.pods import SinglePodPlan
from rollout.control.state.holds import compare_holds, list_holds
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.inventory.bans import refuse_if_banned
from rollout.model.documents.rollouts import Handoff, Hold, RepairPreview
from rollout.model.errors import InputError
from rollout.model.plan import Plan
from rollout.model.status import Status
from rollout.queries.status import rollout_status
from rollout.service.calling import Calling
from rollout.service.confirmation import confirm
from rollout.service.repair import RepairRequest, as_preview, repair_devices
from rollout.service.resource import Resource, use_case
from rollout.service.rollout_records import OnStatus, wait_until_at_rest
from rollout.service.safeguards import authorize_override, may_set_aside


class Pods(Resource[Calling]):
    name = "pods"

    @use_case
    async def retry(
        self,
        pod: str,
        *,
        rollout_id: str | None = None,
        ask_first: bool = False,
        if_revision: int | None = None,
        on_plan: Callable[[Plan], None] | None = None,
        reason: str | None = None,
    ) -> Status:
        """Upgrade a pod that was given up on. `rollout_id` is needed only if it is in several.

        If its rollout has ended, it gets one of its own, and `on_plan` is shown the plan first.
        """
        context, operator = self._context, self._context.operator(reason)

        def check(session: Session) -> RolloutRecord:
            rollout = pods.rollout_of(session, pod, rollout_id)
            pods.check_retry(rollout, pod)
            if rollout.row.state.ended:
                refuse_if_banned(session, [rollout.row.bundle])
                if rollout.pod(pod).wave > rollout.row.wave:
                    why = f"{rollout.id} ended before it had passed the gates ahead of {pod}. "
                    action, to_do = "pods.retry(unopened wave)", f"take {pod} past its gates"
                    authorize_override(session, context, rollout.id, action, to_do, why)
            return rollout

        rollout = await context.read(check)
        await context.temporal()
        if not rollout.row.state.ended:
            await context.write(pods.retry, rollout.id, pod, operator)
            await context.wake(rollout.id)
            return await context.read(rollout_status, rollout.id)
        snapshot = await context.snapshot()
        planned = await context.read(pods.plan_retry, rollout.id, pod, snapshot, context.home)
        question, plan = f"{rollout.id} has ended. Start this rollout of {pod} alone?", planned.plan
        agreed = (rollout.id, plan.mode, sorted(plan.forecast.restarts))
        confirm(question, as_preview(plan), agreed, ask_first, if_revision)
        if on_plan:
            on_plan(planned.plan)
        return await self._start(planned, operator)

    @use_case
    async def skip(
        self, pod: str, *, rollout_id: str | None = None, reason: str | None = None
    ) -> Status:
        """Leave a pod that has not gone out on its old firmware."""

        def skip(session: Session) -> str:
            rollout = pods.rollout_of(session, pod, rollout_id)
            pods.skip(session, rollout.id, pod, self._context.operator(reason))
            return rollout.id

        skipped_in = await self._context.write(skip)
        await self._context.wake_all()
        return await self._context.read(rollout_status, skipped_in)

    @use_case
    async def verify(
        self,
        pod: str,
        *,
        bundle: str | None = None,
        wait: bool = True,
        on_plan: Callable[[Plan, list[str]], None] | None = None,
        on_status: OnStatus | None = None,
        reason: str | None = None,
    ) -> Status:
        """Check a pod that was fixed by hand, and release what is healthy. It flashes nothing.

        By default it is checked against the new bundle or the old, whichever it runs. `on_plan` is
        shown the plan and those bundles. If the pod fails the check, its state is `blocked`.
        """
        from rollout.runtime.scan import read_fleet  # which loads the device drivers

        context, operator = self._context, self._context.operator(reason)
        may_run_either = await context.read(pods.is_quarantined, pod) and not bundle
        await context.temporal()
        if may_run_either:
            async with context.runtime() as runtime:
                await read_fleet(runtime, [f"pod={pod}"], operator)
        snapshot = await context.snapshot()
        planned = await context.read(pods.plan_verify, pod, bundle, snapshot, context.home)
        if on_plan:
            on_plan(planned.plan, planned.goal)
        status = await self._start(planned, operator)
        if wait:
            status = await wait_until_at_rest(context, status.id, False, on_status)
            await context.wake_all()  # another rollout may be waiting for this pod
        return status

    async def _start(self, planned: SinglePodPlan, operator: Operator) -> Status:
        context = self._context
        await context.write(pods.start_single_pod, planned, context.home.clock, operator)
        await context.wake(planned.plan.id)
        return await context.read(rollout_status, planned.plan.id)

    @use_case
    async def handoff(self, pod: str, *, reason: str | None = None) -> Handoff:
        """Give a pod to repair. It keeps its holds, and stops counting against `pods_out`.

        It stops counting at the gates too, if the caller may set a failed gate aside.
        """
        context = self._context

        def hand_off(session: Session) -> str:
            is_allowed = partial(may_set_aside, session, context)
            return pods.hand_off(session, pod, context.operator(reason), is_allowed)

        why = await context.write(hand_off)
        await context.wake_all()
        return Handoff(pod=pod, handed_off=why)

    @use_case
    async def repair(
        self,
        device: str,
        *,
        take_over: bool = False,
        power_on: bool = False,
        allow_mixed: bool = False,
        override_freeze: bool = False,
        ask_first: bool = False,
        if_revision: int | None = None,
        on_preview: Callable[[RepairPreview], None] | None = None,
        reason: str | None = None,
    ) -> Status:
        """Bring a replaced or left-behind device to its pod's baseline, up or down.

        With `if_revision`, it refuses if the device or the work differs from what was confirmed.
        """
        request = RepairRequest([device], take_over, power_on, allow_mixed, override_freeze, reason)
        return (await repair_devices(self._context, request, ask_first, if_revision, on_preview))[0]

    @use_case
    async def repair_many(
        self,
        devices: Sequence[str],
        *,
        take_over: bool = False,
        power_on: bool = False,
        allow_mixed: bool = False,
        override_freeze: bool = False,
        ask_first: bool = False,
        if_revision: int | None = None,
        on_preview: Callable[[RepairPreview], None] | None = None,
        reason: str | None = None,
    ) -> list[Status]:
        """Repair several devices, all of them or none. It may take more than one rollout."""
        request = RepairRequest(devices, take_over, power_on, allow_mixed, override_freeze, reason)
        return await repair_devices(self._context, request, ask_first, if_revision, on_preview)

    @use_case
    async def holds(self, *, on_warning: Callable[[str], None] | None = None) -> list[Hold]:
        """Return every node that we hold, and why, by our records and by the scheduler's.

        If the scheduler can't be read, `on_warning` is told, and only our records are returned.
        """
        context = self._context
        try:
            snapshot, unknown = await context.snapshot_and_unknown_holds()
        except InputError as error:
            if on_warning:
                on_warning(
                    f"These are only our records, since the scheduler can't be read: {error}"
                )
            return await context.read(list_holds)
        return await context.read(compare_holds, snapshot, unknown)
