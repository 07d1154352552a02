"""Manages schedules. Temporal keeps their timing, and the database keeps the rest."""

import asyncio
import time
from collections.abc import Sequence
from datetime import datetime

from sqlalchemy.orm import Session

from rollout.control.operations import canary_runs
from rollout.control.operations.converging import NOTHING_STARTED
from rollout.control.plans.site_policy import has_own_probes, policy_for
from rollout.db.tables import ScheduleRow
from rollout.inventory.selectors import select_pods
from rollout.model.documents.site import Schedule, Triggered
from rollout.model.errors import Conflict, FailedError, Invalid, suggest
from rollout.model.policy import Policy
from rollout.model.values import check_name, format_duration, parse_duration
from rollout.model.windows import check_zone
from rollout.service.arguments import parsed
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case
from rollout.service.safeguards import authorize_policy
from workflows import schedules

_SHORTEST_WINDOW = 10.0  # seconds; Temporal accepts no less
_BEGINS_WITHIN = 600.0  # seconds; a run scans its pods and plans before its rollout exists


class Schedules(Resource[Calling]):
    name = "schedules"

    @use_case
    async def create(
        self,
        name: str,
        *,
        cron: str,
        timezone: str = "UTC",
        policy: Policy | None = None,
        select: Sequence[str] = (),
        window: str = "30m",
        converge: bool = False,
        move_target: bool = False,
        reason: str | None = None,
    ) -> Schedule:
        """Create a schedule. Each run tries the newest candidate bundle on a few pods.

        With `move_target`, a bundle that meets the policy's `rule_out` becomes the target. With
        `converge`, each run converges instead. `window` is how late a run may still begin.
        """
        context, site_policy = self._context, self._context.home.policy
        if policy and has_own_probes(policy, site_policy):
            context.principal.authorize("schedules.create(probes)")
        if move_target:
            context.principal.authorize("schedules.create(move_target)")
            if converge:
                raise Invalid("--move-target is for a canary. Make a second schedule for it.")
            if not (policy or site_policy).canary.rule_out:
                raise Invalid("--move-target needs evidence. Set canary.rule_out in the policy.")
        parsed("NAME", name, check_name)
        zone = parsed("--timezone", timezone, check_zone)
        seconds = parsed("--window", window, parse_duration)
        if seconds < _SHORTEST_WINDOW:
            raise Invalid(f"--window {window}: no run could begin so soon. Give it 10s or more.")
        pods = await context.read(select_pods, select)
        if policy and not context.principal.may("schedules.create(looser)"):
            combined = policy_for(policy, site_policy, pods)
            authorize_policy(context, "schedules.create", combined, len(pods))
        await context.read(_refuse_if_taken, name)
        for pod in set(policy.canary.pods if policy else ()) - set(pods):
            raise Invalid(
                f"The policy's canary.pods: {pod!r} is not selected. {suggest(pod, pods)}"
            )
        row = ScheduleRow(name=name, cron=cron, timezone=zone, window=seconds, selectors=[*select])
        row.policy = policy.model_dump(mode="json") if policy else {}
        row.converges, row.moves_target = converge, move_target
        await schedules.create(await context.temporal(), row)

        def store(session: Session) -> None:
            _refuse_if_taken(session, name)
            session.add(row)
            context.operator(reason).record(session, "schedule create", name)

        await context.write(store)
        return await self._describe(await self._row(name))

    @use_case
    async def pause(self, name: str, *, reason: str | None = None) -> Schedule:
        """Begin no more runs. A run under way goes on."""
        row, operator = await self._row(name), self._context.operator(reason)
        await schedules.pause(await self._context.temporal(), name, operator.describe("paused"))
        await self._context.write(operator.record, "schedule pause", name)
        return await self._describe(row)

    @use_case
    async def resume(self, name: str, *, reason: str | None = None) -> Schedule:
        """Begin runs again. Those that were missed are not made up for."""
        row, operator = await self._row(name), self._context.operator(reason)
        await schedules.resume(await self._context.temporal(), name, operator.describe("resumed"))
        await self._context.write(operator.record, "schedule resume", name)
        return await self._describe(row)

    @use_case
    async def trigger(
        self, name: str, *, wait: bool = False, reason: str | None = None
    ) -> Triggered:
        """Run a schedule now, unless its last run is still under way.

        With `wait`, it returns once the run has started its rollout or found nothing to try.
        """
        context, before = self._context, (await self._row(name)).last_run_at
        if under_way := await context.read(canary_runs.unfinished_canary_run, name):
            return Triggered(began=False, rollout=under_way.id)
        await schedules.trigger(await context.temporal(), name)
        await context.write(context.operator(reason).record, "schedule trigger", name)
        return Triggered(began=True, rollout=await self._await_run(name, before) if wait else None)

    async def _await_run(self, name: str, before: datetime | None) -> str | None:
        gives_up = time.monotonic() + _BEGINS_WITHIN
        while (row := await self._row(name)).last_run_at == before:
            if time.monotonic() > gives_up:
                raise FailedError(
                    f"The run of {name} has not begun. Check that a worker is running."
                )
            await asyncio.sleep(0.2)
        is_idle = (row.last_outcome or "").startswith((canary_runs.NOTHING_TRIED, NOTHING_STARTED))
        if not (row.last_rollout or is_idle):
            raise FailedError(f"{name}: {row.last_outcome}")
        return row.last_rollout

    @use_case
    async def delete(self, name: str, *, reason: str | None = None) -> None:
        """Remove a schedule. A run under way goes on to its verdict."""
        await self._row(name)
        await schedules.delete(await self._context.temporal(), name)

        def delete(session: Session) -> None:
            session.delete(canary_runs.find_schedule(session, name))
            self._context.operator(reason).record(session, "schedule delete", name)

        await self._context.write(delete)

    @use_case
    async def get(self, name: str) -> Schedule:
        """Return a schedule, its next runs and how its last went."""
        return await self._describe(await self._row(name))

    @use_case
    async def list(self) -> list[Schedule]:
        """Return every schedule, by name."""
        rows = await self._context.read(canary_runs.all_schedules)
        return [await self._describe(row) for row in rows]

    async def _row(self, name: str) -> ScheduleRow:
        return await self._context.read(canary_runs.find_schedule, name)

    async def _describe(self, row: ScheduleRow) -> Schedule:
        keys = ("name", "cron", "timezone", "selectors", "canary_pods")
        stored = {
            k: getattr(row, k) for k in (*keys, "last_run_at", "last_outcome", "last_rollout")
        }
        stored |= {"converge": bool(row.converges), "move_target": bool(row.moves_target)}
        timing = await schedules.describe(await self._context.temporal(), row)
        return Schedule.model_validate(stored | timing | {"window": format_duration(row.window)})


def _refuse_if_taken(session: Session, name: str) -> None:
    if session.get(ScheduleRow, name):
        raise Conflict(f"There is a schedule named {name!r}. Delete it, or use another name.")
