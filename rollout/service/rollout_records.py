"""Reads rollouts. These use cases need only the database, so they work while Temporal is down."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from rollout.control.state.rollout import RolloutRecord
from rollout.files.home import Home
from rollout.model.documents.events import RolloutEvent, typed_event
from rollout.model.documents.rollouts import Audit, CommandOutput, RolloutSummary, Violation
from rollout.model.errors import FailedError, InputError, Unavailable
from rollout.model.events import Event
from rollout.model.status import PodDetail, Status
from rollout.planning.audit.audit import audit
from rollout.planning.audit.decision_log import BOOKKEEPING
from rollout.queries.audit_input import audit_input_of, every_event
from rollout.queries.pod_detail import pod_details
from rollout.queries.status import command_outputs, list_rollouts, rollout_status
from rollout.service.calling import Calling
from rollout.service.context import Context
from rollout.service.resource import Resource, use_case
from workflows.discovery import running_server
from workflows.links import workflow_link

OnStatus = Callable[[Status], None]

_SHORTEST_REST = 0.25  # seconds between reads, which is about as fast as a person can follow
# Wait this many times as long as a read took, so that polling a large rollout adds little load.
_REST_PER_READ = 20
_SERVER_MAY_RESTART_FOR = 30.0  # seconds; a restart of Temporal or the database takes a few


class RolloutRecords(Resource[Calling]):
    """Provides the read-only half of `Rollouts`."""

    name = "rollouts"

    @use_case
    async def status(self, rollout_id: str, *, with_phases: bool = True) -> Status:
        """Return a rollout's status. Leaving out each pod's past phases halves the work."""
        return await current_status(self._context, rollout_id, with_phases)

    @use_case
    async def wait(
        self, rollout_id: str, *, through_pauses: bool = False, on_status: OnStatus | None = None
    ) -> Status:
        """Wait until a rollout has ended, or has settled into a pause, and return its status."""
        return await wait_until_at_rest(self._context, rollout_id, through_pauses, on_status)

    @use_case
    async def pod(self, rollout_id: str, pod: str) -> list[PodDetail]:
        """Return what happened to one pod: in the rollout, and then in each of its rollbacks."""
        from workflows.contracts import RolloutRef  # which loads Temporal's library

        details = await self._context.read(pod_details, rollout_id, pod)
        for detail in details:
            rollout = RolloutRef(detail.id, bundle="")
            its_own = rollout.pod_workflow_id(pod, detail.has_gone_out)
            workflow_id = its_own if detail.devices else rollout.workflow_id
            with suppress(InputError):
                detail.temporal_ui = workflow_link(self._context.home, workflow_id)
        return details

    @use_case
    async def events(self, rollout_id: str, *, everything: bool = False) -> list[RolloutEvent]:
        """Return a rollout's events in order. `everything` adds each hold and device action."""
        found = await self._context.read(every_event if everything else _main_events, rollout_id)
        return [typed_event(event) for event in found]

    @use_case
    async def audit(self, rollout_id: str) -> Audit:
        """Check a rollout's events against the planner's rules."""

        def check(session: Session) -> Audit:
            events = every_event(session, rollout_id)
            broken = [
                Violation(**asdict(b)) for b in audit(events, audit_input_of(session, rollout_id))
            ]
            return Audit(id=rollout_id, events=len(events), clean=not broken, violations=broken)

        return await self._context.read(check)

    @use_case
    async def outputs(self, rollout_id: str, *, pod: str | None = None) -> list[CommandOutput]:
        """Return what the site's hooks and health commands printed."""
        return await self._context.read(command_outputs, rollout_id, pod)

    @use_case
    async def report(self, plan_id: str) -> str:
        """Return a plan or a rollout as one web page, which works offline."""
        from rollout.queries.report_data import read_report_data
        from rollout.report.html.page import render

        return await self._context.run(render, await self._context.read(read_report_data, plan_id))

    @use_case
    async def list(self) -> list[RolloutSummary]:
        """Return every rollout, oldest first."""
        return await self._context.read(list_rollouts)


async def current_status(context: Context, rollout_id: str, with_phases: bool = True) -> Status:
    return await context.read(rollout_status, rollout_id, with_phases, has_no_server(context.home))


def has_no_server(home: Home) -> bool:
    """Return whether the home relies on its own Temporal server, and that is not running."""
    try:
        return not (home.site.temporal.address or running_server(home))
    except InputError:  # a mistake in site.yaml must not hide the status
        return False


def _main_events(session: Session, rollout_id: str) -> list[Event]:
    events = RolloutRecord(session, rollout_id).events()
    return [event for event in events if event["event"] not in BOOKKEEPING]


async def wait_until_at_rest(
    context: Context, rollout_id: str, through_pauses: bool, on_status: OnStatus | None
) -> Status:
    """Poll a rollout's status. It gives up if the home's own server is not running."""
    home, gives_up = context.home, None
    while True:
        began = time.monotonic()
        status = await _status_with_retries(context, rollout_id)
        if status.state.ended or (status.at_rest and not through_pauses):
            return status
        if not has_no_server(home):
            gives_up = began + _SERVER_MAY_RESTART_FOR
        elif gives_up is None or began >= gives_up:
            raise (Unavailable if gives_up is None else FailedError)(
                f"No server is running in {home.path}, so {rollout_id} can't go on. "
                "Start one with `rollout serve`, on the machine that has that folder."
            )
        if on_status:
            on_status(status)
        await asyncio.sleep(max((time.monotonic() - began) * _REST_PER_READ, _SHORTEST_REST))


async def _status_with_retries(context: Context, rollout_id: str) -> Status:
    gives_up = time.monotonic() + _SERVER_MAY_RESTART_FOR
    while time.monotonic() < gives_up:
        with suppress(OperationalError):
            return await context.read(rollout_status, rollout_id)
        await asyncio.sleep(1)
    return await context.read(rollout_status, rollout_id)
