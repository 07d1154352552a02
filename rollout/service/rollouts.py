"""Starts, pauses, resumes, approves, aborts and rolls back rollouts.

Each of these checks the request, connects to Temporal, and only then writes. The transaction that
writes checks the rollout's state again, since that may have changed in between.
"""

from collections.abc import Callable

from sqlalchemy.orm import Session

from rollout.control.operations import lifecycle, rollbacks
from rollout.control.operations.urgent import apply_requests
from rollout.control.plans.plans import find_plan
from rollout.control.plans.rollback_targets import Goals
from rollout.control.plans.site_policy import refuse_if_outdated
from rollout.control.state import binding
from rollout.control.state.rollout import RolloutRecord, revision_of
from rollout.db.command_log import Operator
from rollout.db.inbox import Request
from rollout.db.tables import PlanRow
from rollout.files.images import ImageStore
from rollout.inventory.bundles import catalogue
from rollout.model.errors import Conflict, FailedError, InputError
from rollout.model.plan import Plan
from rollout.model.policy import Budget, Limits, Policy
from rollout.model.status import Status
from rollout.model.text import count, some
from rollout.model.values import CountOrShare
from rollout.service.arguments import parsed
from rollout.service.calling import Calling
from rollout.service.confirmation import ConfirmationRequired, confirm
from rollout.service.resource import use_case
from rollout.service.rollout_records import RolloutRecords, current_status
from rollout.service.safeguards import (
    authorize_override,
    authorize_policy,
    authorize_setting_aside,
    require_second_person,
)


class Rollouts(RolloutRecords[Calling]):
    @use_case
    async def start(
        self,
        plan_id: str,
        *,
        allow_over_budget: bool = False,
        allow_downgrade: bool = False,
        override_freeze: bool = False,
        ask_first: bool = False,
        reason: str | None = None,
    ) -> Status:
        """Run a plan. The rollout's id is the plan's, and starting it again changes nothing.

        `override_freeze` needs a reason, and can also be given for a rollout that is under way.
        """
        context, operator = self._context, self._context.operator(reason)
        if override_freeze:
            context.principal.authorize("rollouts.start(override_freeze)")
        plan = await context.read(find_plan, plan_id)
        is_new = not await context.read(lifecycle.is_started, plan_id)
        if override_freeze and not await context.read(lifecycle.overrides_freezes, plan_id):
            await context.read(require_second_person, context, plan_id, "override a freeze for it")
        if is_new:
            await self._check_start(plan, allow_over_budget, allow_downgrade)
        if is_new or override_freeze:
            await context.read(lifecycle.check_freezes, plan, override_freeze, operator)
        await context.temporal()
        if is_new and ask_first:
            raise ConfirmationRequired("Start this rollout?", plan)

        def start(session: Session) -> None:
            lifecycle.start(session, plan, context.home.clock, operator)
            if override_freeze:
                lifecycle.override_freezes(session, plan_id, operator)

        await context.write(start)
        return await self._wake(plan_id)

    async def _check_start(
        self, plan: Plan, allow_over_budget: bool, allow_downgrade: bool
    ) -> None:
        context = self._context
        home = context.home
        await context.read(
            binding.refuse_if_settings_changed, plan.id, home.scheduler, home.platforms
        )
        await context.read(lifecycle.check_start, plan)
        planned = await context.read(lambda session: session.get_one(PlanRow, plan.id).policy)
        refuse_if_outdated(plan.id, Policy.model_validate(planned), home.policy)
        if plan.downgrade and not allow_downgrade:
            raise Conflict(
                f"Plan {plan.id} is a downgrade: {plan.downgrade.rstrip('.')}. "
                "If you mean that, pass --allow-downgrade."
            )
        store = ImageStore(context.home.images)
        for image in (await context.read(catalogue)).release([plan.bundle]).images:
            await context.run(store.path_of, image)
        if plan.over_budget and not allow_over_budget:
            raise Conflict(
                f"Plan {plan.id} forecasts a pod P90 of {plan.forecast.pod_p90_minutes:g} min, "
                f"over its budget of {plan.budget_minutes:g}. Plan again with "
                "stage_while_running or a larger budget.p90, or pass --over-budget."
            )

    @use_case
    async def pause(
        self,
        rollout_id: str,
        *,
        require_temporal: bool = False,
        if_revision: int | None = None,
        on_warning: Callable[[str], None] | None = None,
        reason: str | None = None,
    ) -> Status:
        """Stop admitting pods. Those in flight finish, and stopped replicas start again.

        It works while Temporal is down, site.yaml is wrong or the database takes no write.
        `on_warning` is then told what stood in the way.
        """
        context = self._context
        await context.read(_live_rollout, rollout_id, if_revision)
        if require_temporal:
            await context.temporal()
        operator = context.operator(reason)
        warning = await context.write_urgently(
            Request("pause", rollout_id, operator.name, operator.reason),
            lambda session: lifecycle.pause(session, rollout_id, operator),
        )
        try:
            await context.wake(rollout_id)
        except (InputError, FailedError) as error:
            warning = warning or f"{error} The pause is recorded all the same."
        if warning and on_warning:
            on_warning(warning)
        return await current_status(context, rollout_id)

    @use_case
    async def resume(
        self,
        rollout_id: str,
        *,
        budget: str | None = None,
        pods_out: str | None = None,
        rebind: bool = False,
        override_gate: bool = False,
        if_revision: int | None = None,
        reason: str | None = None,
    ) -> Status:
        """Go on after a pause, and try blocked pods again. It can set a new budget or limit.

        If a gate paused the rollout, this raises ConfirmationRequired unless it is given both
        `override_gate` and `if_revision`. It then sets the evidence aside and lifts the gate's ban.
        With `rebind`, the rollout takes on the site's present profiles and scheduler address.
        """
        if rebind:
            self._context.principal.authorize("rollouts.resume(rebind)")
        context, operator = self._context, self._context.operator(reason)
        p90 = None if budget is None else parsed("--budget", budget, _budget)
        slots = None if pods_out is None else parsed("--pods-out", pods_out, _pods_out)

        def check(session: Session) -> RolloutRecord:
            rollout = _live_rollout(session, rollout_id, if_revision)
            lifecycle.check_resume(rollout, operator, p90)
            if p90 or slots:
                asked = rollout.policy.model_copy(deep=True)
                asked.budget.p90 = p90 or asked.budget.p90
                asked.limits.pods_out = slots or asked.limits.pods_out
                pods = len(rollout.pods())
                authorize_policy(context, "rollouts.resume", asked, pods, rollout.policy)
            return rollout

        def resume(session: Session) -> None:
            apply_requests(session)
            row = check(session).row
            if rebind:
                lifecycle.rebind(session, rollout_id, context.home.scheduler, operator)
            bound, current = binding.scheduler_of(row), context.home.site.scheduler
            why = binding.scheduler_change(bound, current)
            if why and row.reason.startswith(why):
                raise Conflict(f"{why}. Put it back, or pass --rebind if the scheduler has moved.")
            has_evidence = row.pause_cause and row.pause_cause.has_evidence
            if has_evidence or row.has_failed:
                authorize_setting_aside(session, context, rollout_id)
            if has_evidence and (not override_gate or if_revision is None):
                raise ConfirmationRequired(
                    "Set that evidence aside, lift any ban that it caused, and go on?",
                    "A gate stopped it: " + "; ".join(filter(None, (row.reason, row.trouble))),
                    revision_of(session, rollout_id),
                )
            lifecycle.resume(session, rollout_id, operator, p90, slots, if_revision)

        await context.read(check)
        await context.temporal()
        await context.write(resume)
        return await self._wake(rollout_id)

    @use_case
    async def approve(
        self,
        rollout_id: str,
        *,
        override_gate: bool = False,
        if_revision: int | None = None,
        reason: str | None = None,
    ) -> Status:
        """Pass a wave that waits for approval.

        If the wave's gate is inconclusive, this raises ConfirmationRequired unless it is given both
        `override_gate` and `if_revision`.
        """
        context = self._context

        def check(session: Session) -> tuple[RolloutRecord, str]:
            rollout = _live_rollout(session, rollout_id, if_revision)
            require_second_person(session, context, rollout_id, "approve it")
            return rollout, lifecycle.check_approve(rollout)

        def approve(session: Session) -> None:
            apply_requests(session)
            rollout, evidence = check(session)
            if rollout.row.inconclusive and (not override_gate or if_revision is None):
                revision = revision_of(session, rollout_id)
                raise ConfirmationRequired("Go on without an answer?", evidence, revision)
            lifecycle.approve(session, rollout_id, context.operator(reason), if_revision)

        await context.read(check)
        await context.temporal()
        await context.write(approve)
        return await self._wake(rollout_id)

    @use_case
    async def abort(
        self,
        rollout_id: str,
        *,
        ask_first: bool = False,
        if_revision: int | None = None,
        reason: str | None = None,
    ) -> Status:
        """End a rollout early. Pods in flight finish, and healthy nodes are freed."""
        context = self._context
        await context.read(_live_rollout, rollout_id, if_revision)
        await context.temporal()
        if ask_first:
            raise ConfirmationRequired(f"Abort {rollout_id}? It can't be resumed.")
        await context.write(lifecycle.abort, rollout_id, context.operator(reason))
        return await self._wake(rollout_id)

    @use_case
    async def rollback(
        self,
        rollout_id: str,
        *,
        to: str | None = None,
        ask_first: bool = False,
        if_revision: int | None = None,
        on_plan: Callable[[Plan], None] | None = None,
        reason: str | None = None,
    ) -> Status:
        """Ban a rollout's bundle, and put the earlier one back on the pods that it changed.

        A live rollout first finishes the pods in flight. For one that has ended, the rollback is
        planned at once, and `on_plan` is shown that plan before it starts.
        """
        context, operator = self._context, self._context.operator(reason)
        row = await context.read(lambda session: RolloutRecord(session, rollout_id).row)
        if await context.read(rollbacks.is_being_undone, rollout_id):
            return await self._wake(rollout_id)
        if not row.state.ended:
            await context.read(_live_rollout, rollout_id, if_revision)
        elif if_revision == await context.read(revision_of, rollout_id):
            if_revision = None  # it is the status's, and not that of a plan that was shown

        def check(session: Session) -> Goals:
            rollout = RolloutRecord(session, rollout_id)
            goals = rollbacks.goals_for(rollout, to)
            if to and (pods := rollbacks.untried_on(rollout, to)):
                why = f"{to} is not promoted, and has never been on {some(pods)}. "
                action, to_do = "rollouts.rollback(untried)", f"roll it back to the untried {to}"
                authorize_override(session, context, rollout_id, action, to_do, why)
            return goals

        targets = await context.read(check)
        await context.temporal()
        if row.state.ended:
            await self._roll_back_ended(rollout_id, to, ask_first, if_revision, on_plan, operator)
        elif ask_first:
            where = (
                f" to {some(targets.summary({}).to)}" if targets.of or targets.of_switches else ""
            )
            pods = count(len(targets.of), "pod")
            if targets.of_switches:
                pods += f" and {count(len(targets.of_switches), 'switch', 'switches')}"
            raise ConfirmationRequired(f"Ban {row.bundle}, and roll {pods} back{where}?")
        elif not await context.write(_ask_live_rollout_to_roll_back, rollout_id, to, operator):
            await self._roll_back_ended(rollout_id, to, False, None, on_plan, operator)
        return await self._wake(rollout_id)

    async def _roll_back_ended(
        self,
        rollout_id: str,
        to: str | None,
        ask_first: bool,
        if_revision: int | None,
        on_plan: Callable[[Plan], None] | None,
        operator: Operator,
    ) -> None:
        context = self._context
        snapshot = await context.snapshot()
        planned = await context.read(
            rollbacks.plan_rollback, rollout_id, to, snapshot, context.home
        )
        if planned is None:
            raise Conflict(
                f"No pod still has what {rollout_id} gave it, so there is nothing to undo."
            )
        question = f"Ban the bundle of {rollout_id}, and roll it back?"
        confirm(question, planned.plan, sorted(planned.goals.items()), ask_first, if_revision)
        if on_plan:
            on_plan(planned.plan)

        def begin(session: Session) -> None:
            rollbacks.ask_for_rollback(session, rollout_id, to, operator)
            rollbacks.hand_over(session, planned, operator)

        await context.write(begin)

    async def _wake(self, rollout_id: str) -> Status:
        await self._context.wake(rollout_id)
        return await current_status(self._context, rollout_id)


def _budget(text: str) -> float:
    return Budget.model_validate({"p90": text}).p90


def _pods_out(text: str) -> CountOrShare:
    return Limits.model_validate({"pods_out": text}).pods_out


def _live_rollout(session: Session, rollout_id: str, if_revision: int | None) -> RolloutRecord:
    """Return the rollout or its rollback. Raise Conflict if it has ended, or has changed."""
    rollout = lifecycle.find_live_rollout(session, rollout_id)
    if if_revision is not None and if_revision != (revision := revision_of(session, rollout_id)):
        raise Conflict(
            f"{rollout_id} has changed since you looked, from revision {if_revision} to "
            f"{revision}. Read its status, and decide again."
        )
    return rollout


def _ask_live_rollout_to_roll_back(
    session: Session, rollout_id: str, to: str | None, operator: Operator
) -> bool:
    """Order the rollback. Return False if the rollout has just ended, and so can't carry it out."""
    if RolloutRecord(session, rollout_id).row.state.ended:
        return rollbacks.is_being_undone(session, rollout_id)
    rollbacks.ask_for_rollback(session, rollout_id, to, operator)
    return True
