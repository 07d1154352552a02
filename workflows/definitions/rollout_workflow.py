"""Define the workflow that drives a rollout."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy, SearchAttributePair, TypedSearchAttributes
from temporalio.exceptions import WorkflowAlreadyStartedError

from workflows import contracts, markdown
from workflows.contracts import PodRef, Reconciled, RolloutRef, SwitchesRef
from workflows.definitions.probe_workflow import ProbeWorkflow, run_probes

# Events before the workflow continues as new. A short history is quick for a worker to replay.
_LONGEST_HISTORY = 2_000
# Only `reconcile` starts stopped replicas (the "always restart" rule), so it never gives up.
_RETRY_FOREVER = RetryPolicy(maximum_interval=timedelta(seconds=10))


@workflow.defn(name=contracts.ROLLOUT_WORKFLOW)
class RolloutWorkflow:
    """This workflow reconciles, starts the pod workflows that are needed, sleeps, and repeats."""

    def __init__(self) -> None:
        self._woken = False
        self._probing: asyncio.Task[None] | None = None

    @workflow.signal(name=contracts.WAKE_SIGNAL)
    def wake(self) -> None:
        """Reconcile now, because something has changed in SQL."""
        self._woken = True

    @workflow.run
    async def run(self, rollout: RolloutRef) -> str:
        shown: Reconciled | None = None
        while True:
            self._woken = False
            now: Reconciled = await workflow.execute_activity(
                "reconcile",
                rollout,
                result_type=Reconciled,
                start_to_close_timeout=timedelta(minutes=10),
                heartbeat_timeout=timedelta(seconds=20),
                retry_policy=_RETRY_FOREVER,
                summary=markdown.summary(shown.headline if shown else "decide what to do next"),
            )
            _show(now, shown)
            shown = now
            # Earlier versions' results have no switches, so they replay.
            await asyncio.gather(*map(_launch, now.launch), *map(_launch, now.switches))
            if now.rollback:
                await start_rollout(now.rollback, f"roll back to {now.rollback.bundle}")
            if now.ended:
                return now.state
            if now.run_probes and not self._probing:
                if workflow.patched("probes-in-a-child"):
                    await _start_probes(rollout)
                else:
                    self._probing = asyncio.create_task(self._probe(rollout))
            if now.wake_after:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=now.wake_after)
            info = workflow.info()
            too_long = info.get_current_history_length() > _LONGEST_HISTORY
            if (too_long and not self._probing) or info.is_continue_as_new_suggested():
                workflow.continue_as_new(rollout)

    async def _probe(self, rollout: RolloutRef) -> None:
        """Run the probes as the first release did. Only its histories still come here."""
        await run_probes(rollout)
        self._probing, self._woken = None, True


async def start_rollout(rollout: RolloutRef, summary: str) -> Awaitable[str] | None:
    """Start a rollout as a child that outlives its parent. Return None if it is already running."""
    try:
        return await workflow.start_child_workflow(
            RolloutWorkflow.run,
            rollout,
            id=rollout.workflow_id,
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            search_attributes=rollout.search_attributes,
            static_summary=markdown.summary(summary),
        )
    except WorkflowAlreadyStartedError:
        return None


async def _start_probes(rollout: RolloutRef) -> None:
    """Run the probes in a workflow of their own, which outlives our continue-as-new.

    A probe may take an hour, and a stopped replica can't wait that long for a decision.
    """
    with suppress(WorkflowAlreadyStartedError):
        await workflow.start_child_workflow(
            ProbeWorkflow.run,
            rollout,
            id=f"{rollout.workflow_id}-probes",
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            search_attributes=rollout.search_attributes,
            static_summary="run the policy's probes",
        )


def _show(now: Reconciled, before: Reconciled | None) -> None:
    """Show the rollout's status in Temporal's web UI, and keep its memo up to date."""
    was = before.memo if before else {}
    if changed := {key: value for key, value in now.memo.items() if was.get(key) != value}:
        workflow.upsert_memo(changed)  # earlier versions' results have none, so they replay
    workflow.set_current_details(markdown.bullets([now.headline, *now.lines]))
    if before is None or (before.state, before.wave) != (now.state, now.wave):
        workflow.upsert_search_attributes(
            [contracts.PHASE.value_set(now.state), contracts.WAVE.value_set(now.wave)]
        )


async def _launch(unit: PodRef | SwitchesRef) -> None:
    """Start the workflow of a pod or of a batch of switches, unless it is already running."""
    is_pod = isinstance(unit, PodRef)
    name = unit.pod if isinstance(unit, PodRef) else unit.name
    attributes = [
        SearchAttributePair(contracts.ROLLOUT, unit.rollout.id),
        SearchAttributePair(contracts.BUNDLE, unit.rollout.bundle),
        SearchAttributePair(contracts.FABRIC, unit.fabric),
        *[SearchAttributePair(contracts.POD, name)] * is_pod,
    ]
    work = "upgrade" if unit.going_out else "prepare"
    with suppress(WorkflowAlreadyStartedError):
        await workflow.start_child_workflow(
            "Pod" if is_pod else "Switches",
            unit,
            id=unit.workflow_id,
            # It must outlive our continue-as-new, and its work is never dropped half done.
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            search_attributes=TypedSearchAttributes(
                [*attributes, SearchAttributePair(contracts.WAVE, unit.wave)]
            ),
            static_summary=markdown.summary(f"{work} {name}, wave {unit.wave}"),
        )
