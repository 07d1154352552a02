"""Define the workflow that runs a rollout's probes once."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, FailureError

from workflows import contracts
from workflows.contracts import RolloutRef


@workflow.defn(name="Probes")
class ProbeWorkflow:
    """This workflow runs the probes, and then wakes the rollout."""

    @workflow.run
    async def run(self, rollout: RolloutRef) -> None:
        await run_probes(rollout)
        with suppress(FailureError):  # the rollout also wakes on a timer
            handle = workflow.get_external_workflow_handle(rollout.workflow_id)
            await handle.signal(contracts.WAKE_SIGNAL)


async def run_probes(rollout: RolloutRef) -> None:
    with suppress(ActivityError):  # with no result, the planner asks for the probes again
        await workflow.execute_activity(
            "probe",
            rollout,
            start_to_close_timeout=timedelta(hours=24),
            heartbeat_timeout=timedelta(seconds=20),
            retry_policy=RetryPolicy(maximum_attempts=5),
            summary="run the policy's probes",
        )
