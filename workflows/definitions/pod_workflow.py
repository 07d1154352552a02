"""Define the workflow that prepares or upgrades one pod."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    FailureError,
    is_cancelled_exception,
)
from temporalio.exceptions import TimeoutError as ActivityTimeoutError

from rollout.model.states import Phase, PodStep
from workflows import contracts, markdown
from workflows.contracts import PhaseRequest, PhaseResult, PodRef

# These are short because the web UI's timeline cuts long ones off.
_PURPOSE = {
    Phase.CHECK: "look at every device",
    Phase.STAGE: "write the inactive slots",
    Phase.DRAIN: "hold the nodes, and wait for jobs to go",
    Phase.FLASH: "write and arm",
    Phase.ACTIVATE: "power cycle, switches first",
    Phase.VERIFY: "read the versions back",
    Phase.RELEASE: "give back what is healthy",
    Phase.LATE_TRAYS: "finish them while the pod trains",
}

# Activities enforce their own deadlines, so a retry means a dead worker, an outage or a bug. These
# attempts last about half an hour. After that a bug sends the pod to its release phase.
_RETRY_BOUNDED = RetryPolicy(maximum_interval=timedelta(seconds=60), maximum_attempts=35)
# The release phase never gives up, because it records the pod's result and ends its claim.
_RETRY_FOREVER = RetryPolicy(maximum_interval=timedelta(seconds=30))


@workflow.defn(name="Pod")
class PodWorkflow:
    """This workflow runs one activity for each phase. Each result names the next phase."""

    @workflow.run
    async def run(self, pod: PodRef) -> str:
        done: list[str] = []
        result = PhaseResult("", Phase.DRAIN if pod.going_out else Phase.CHECK)
        while result.next_phase:
            phase = Phase(result.next_phase)
            workflow.upsert_search_attributes([contracts.PHASE.value_set(phase)])
            workflow.set_current_details(markdown.bullets([*done, f"now: {_PURPOSE[phase]}"]))
            previous, outcome = result, None
            while outcome is None:
                outcome = await _run_phase(pod, phase, previous)
            result = outcome
            done.append(f"{phase.replace('_', ' ')}: {result.summary}")
            if phase is Phase.RELEASE:
                await _wake_rollout(pod)
        workflow.upsert_search_attributes([contracts.PHASE.value_set(result.outcome)])
        workflow.set_current_details(markdown.bullets(done))
        if result.outcome == PodStep.QUARANTINED and workflow.patched("quarantine-fails"):
            # Otherwise the web UI would show it as a green "Completed".
            raise ApplicationError(result.summary, type="Quarantined", non_retryable=True)
        return result.summary


async def _run_phase(pod: PodRef, phase: Phase, previous: PhaseResult) -> PhaseResult | None:
    """Run a phase's activity. If it keeps failing, return a result that leads to the release.

    If that was for an outage or for workers' deaths, return None, to have it run again.
    """
    on_control = phase in contracts.CONTROL_PHASES
    so_far = f" ({previous.summary})" if previous.summary and phase is not Phase.LATE_TRAYS else ""
    try:
        result: PhaseResult = await workflow.execute_activity(
            phase.value,
            PhaseRequest(pod.rollout.id, pod.pod, pod.going_out, previous.failure),
            result_type=PhaseResult,
            task_queue=contracts.CONTROL_QUEUE
            if on_control
            else contracts.fabric_queue(pod.fabric),
            start_to_close_timeout=timedelta(hours=24),
            heartbeat_timeout=timedelta(seconds=20),
            retry_policy=_RETRY_FOREVER if phase is Phase.RELEASE else _RETRY_BOUNDED,
            summary=markdown.summary(_PURPOSE[phase] + so_far),
        )
    except ActivityError as error:
        if is_cancelled_exception(error):
            raise
        cause = error.cause
        is_site = isinstance(cause, ApplicationError) and cause.type == contracts.SITE_FAULT
        if (is_site or isinstance(cause, ActivityTimeoutError)) and workflow.patched(
            "outages-end-no-phase"
        ):
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(pod)  # every phase can be repeated
            return None
        failure = f"its {phase} phase kept failing: {error.cause}"
        return PhaseResult(failure, Phase.RELEASE, failure)
    return result


async def _wake_rollout(pod: PodRef) -> None:
    # The rollout also wakes on a timer, so a lost signal costs only time.
    with suppress(FailureError):
        rollout = workflow.get_external_workflow_handle(pod.rollout.workflow_id)
        await rollout.signal(contracts.WAKE_SIGNAL)
