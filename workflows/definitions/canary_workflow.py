"""Define the workflow for one run of a schedule.

The rollout that it starts records the verdict, so the verdict survives if this workflow is lost.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from workflows import contracts, markdown
from workflows.contracts import CanaryRunBegun, CanaryRunRequest
from workflows.definitions.rollout_workflow import start_rollout


@workflow.defn(name=contracts.CANARY_WORKFLOW)
class CanaryWorkflow:
    """This workflow begins a canary run, and waits for its rollout to end."""

    @workflow.run
    async def run(self, schedule: str) -> str:
        # The server starts this workflow on time, even when no worker is there to run it.
        due_at = workflow.info().workflow_start_time.timestamp()
        begun: CanaryRunBegun = await workflow.execute_activity(
            "begin_trial",
            CanaryRunRequest(schedule, due_at),
            result_type=CanaryRunBegun,
            start_to_close_timeout=timedelta(minutes=30),
            heartbeat_timeout=timedelta(seconds=20),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
            summary="choose a bundle, and plan its wave",
        )
        workflow.set_current_details(markdown.bullets([begun.outcome]))
        rollout = begun.rollout
        if rollout and (running := await start_rollout(rollout, f"try {rollout.bundle}")):
            return f"{begun.outcome}: {await running}"
        return begun.outcome
