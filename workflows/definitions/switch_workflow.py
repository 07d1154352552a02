"""Define the workflow that stages or upgrades one batch of Ethernet switches."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

from workflows import contracts, markdown
from workflows.contracts import SwitchesRef

# A drained spine is undrained only by this activity, so it never gives up.
_RETRY_FOREVER = RetryPolicy(maximum_interval=timedelta(seconds=30))


@workflow.defn(name="Switches")
class SwitchWorkflow:
    @workflow.run
    async def run(self, batch: SwitchesRef) -> str:
        summary: str = await workflow.execute_activity(
            "switches",
            batch,
            result_type=str,
            task_queue=contracts.fabric_queue(batch.fabric),
            start_to_close_timeout=timedelta(hours=24),
            heartbeat_timeout=timedelta(seconds=20),
            retry_policy=_RETRY_FOREVER,
            summary=markdown.summary(
                "restart and verify" if batch.going_out else "check and stage"
            ),
        )
        with suppress(FailureError):  # the rollout also wakes on a timer
            rollout = workflow.get_external_workflow_handle(batch.rollout.workflow_id)
            await rollout.signal(contracts.WAKE_SIGNAL)
        return summary
