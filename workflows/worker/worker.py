"""Serve the control queue, and one task queue for each fabric."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from typing import Any

import structlog
from sqlalchemy.exc import OperationalError, SQLAlchemyError
from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from rollout.db.database import Database
from rollout.inventory.devices import fabric_names
from rollout.model.states import Phase
from rollout.runtime.connections import Runtime
from workflows.activities import heartbeat
from workflows.activities.canary_runs import CanaryRuns
from workflows.activities.converge import Converger
from workflows.activities.pod_phases import pod_activity
from workflows.activities.probes import Prober
from workflows.activities.reconcile import Reconciler
from workflows.activities.switches import SwitchActivity
from workflows.contracts import CONTROL_PHASES, CONTROL_QUEUE, fabric_queue
from workflows.definitions.canary_workflow import CanaryWorkflow
from workflows.definitions.converge_workflow import ConvergeWorkflow
from workflows.definitions.pod_workflow import PodWorkflow
from workflows.definitions.probe_workflow import ProbeWorkflow
from workflows.definitions.rollout_workflow import RolloutWorkflow
from workflows.definitions.switch_workflow import SwitchWorkflow
from workflows.worker.job_monitor import JobMonitor
from workflows.worker.supervisor import Supervisor
from workflows.worker.webhooks import WebhookSender

log = structlog.get_logger()

WORKFLOWS = [
    RolloutWorkflow,
    PodWorkflow,
    CanaryWorkflow,
    ConvergeWorkflow,
    ProbeWorkflow,
    SwitchWorkflow,
]
# This is high because activities mostly wait, and a pod with no slot would sit idle while out.
_SLOTS = 10_000
_OPTIONS: dict[str, Any] = {
    "max_concurrent_activities": _SLOTS,
    "max_heartbeat_throttle_interval": heartbeat.SENT_EVERY,
    # This lets uploads under way finish. Everything else stops within seconds.
    "graceful_shutdown_timeout": timedelta(minutes=5),
}
# Seconds. The query is cheap, and a newly imported fabric's pods wait until it is served.
_NEW_FABRICS_EVERY = 1.0
# Seconds. This query is cheap too, and every writer waits for a worker that is frozen in a write.
_FROZEN_WRITERS_EVERY = 1.0


def workflow_runner() -> SandboxedWorkflowRunner:
    """Return a workflow sandbox that reuses our imported modules.

    Importing them again for each workflow would cost a hundred times the workflow's own work.
    """
    passed = ("rollout", "workflows.contracts", "workflows.markdown")
    return SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules(*passed))


async def _end_frozen_writers(database: Database) -> None:
    while True:
        with suppress(SQLAlchemyError):  # the worker's other loops report an outage
            await database.end_frozen_writers()
        await asyncio.sleep(_FROZEN_WRITERS_EVERY)


async def run_worker(
    client: Client,
    runtime: Runtime,
    fabrics: Sequence[str],
    on_ready: Callable[[], None],
    stop: asyncio.Event,
) -> None:
    """Serve the queues until `stop` is set.

    If `fabrics` is empty, every fabric is served, including those that are imported later.
    """
    monitor = JobMonitor(runtime)
    control = Worker(
        client,
        task_queue=CONTROL_QUEUE,
        workflows=WORKFLOWS,
        activities=[
            Reconciler(runtime, client, monitor.compare).reconcile,
            Prober(runtime).probe,
            CanaryRuns(runtime).begin_canary_run,
            Converger(runtime).converge,
            *(pod_activity(runtime, phase) for phase in CONTROL_PHASES),
        ],
        workflow_runner=workflow_runner(),
        # A workflow that a dead worker had in memory waits this long for it.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
        **_OPTIONS,
    )
    on_devices = [pod_activity(runtime, p) for p in Phase if p not in CONTROL_PHASES]
    served: set[str] = set()
    running = [control]
    async with AsyncExitStack() as workers:

        async def serve_new_fabrics() -> None:
            for fabric in set(fabrics or await runtime.database.run_read(fabric_names)) - served:
                served.add(fabric)
                worker = Worker(
                    client,
                    task_queue=fabric_queue(fabric),
                    activities=[*on_devices, SwitchActivity(runtime).run],
                    **_OPTIONS,
                )
                running.append(await workers.enter_async_context(worker))
                log.info("serving a fabric", fabric=fabric)

        # This begins first and ends last, since our own first or last write may be kept waiting.
        workers.callback(asyncio.create_task(_end_frozen_writers(runtime.database)).cancel)
        # It begins before any activity can run, to find out whether the database can be trusted.
        await workers.enter_async_context(Supervisor(runtime, client, fabrics).running(stop))
        for background_loop in (monitor.run_forever(), WebhookSender(runtime).run_forever()):
            workers.callback(asyncio.create_task(background_loop).cancel)
        await workers.enter_async_context(control)
        await serve_new_fabrics()
        on_ready()
        while not stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _NEW_FABRICS_EVERY)
            try:
                await serve_new_fabrics()
            except OperationalError as error:
                log.warning("the database can't be read", error=str(error.orig))
        await asyncio.gather(*(worker.shutdown() for worker in running))
