"""Define the workflow for one run of a converge schedule."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from workflows import contracts, markdown
from workflows.contracts import CanaryRunRequest, Converged
from workflows.definitions.rollout_workflow import start_rollout


@workflow.defn(name=contracts.CONVERGE_WORKFLOW)
class ConvergeWorkflow:
    """This workflow converges once. It doesn't wait for its rollouts, so that scans go on."""

    @workflow.run
    async def run(self, schedule: str) -> str:
        done: Converged = await workflow.execute_activity(
            "converge",
            CanaryRunRequest(schedule, workflow.info().workflow_start_time.timestamp()),
            result_type=Converged,
            start_to_close_timeout=timedelta(hours=6),
            heartbeat_timeout=timedelta(seconds=20),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
            summary="scan, and compare with the targets",
        )
        workflow.set_current_details(markdown.bullets([done.outcome]))
        for rollout in done.rollouts:
            await start_rollout(rollout, f"converge on {rollout.bundle}")
        return done.outcome
