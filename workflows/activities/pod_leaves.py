"""Keep a pod's phase in step with its leaf switches, which another workflow is working on."""

from collections.abc import Awaitable, Callable

from temporalio import activity

from rollout.control.execution.journal import PhaseAttempt
from rollout.control.execution.leaves import LeavesOfPod, leaves_of_pod
from rollout.db.database import Database
from rollout.model.progress import DeviceStep, ProgressSummary
from rollout.model.states import BEING_CHECKED, Cause, PodStep
from workflows.activities.heartbeat import worker_stopping_error


class PodLeaves:
    """This reads a pod's leaves from SQL, and copies what it finds into the pod's progress."""

    def __init__(self, database: Database, attempt: PhaseAttempt, overall: ProgressSummary) -> None:
        self._database, self._attempt, self._overall = database, attempt, overall

    async def read(self) -> LeavesOfPod:
        attempt, pod = self._attempt, self._attempt.pod_progress
        leaves = await self._database.run_read(leaves_of_pod, attempt.rollout, attempt.pod)
        self._overall.leaves = leaves.step
        if leaves.failure and attempt.step is not PodStep.FINISHING:
            pod.hooked |= leaves.were_restarted
            # Trays that are part way through their power cycles are finished first.
            if not pod.opened or self._overall.reached(DeviceStep.VERIFIED):
                pod.fail(*leaves.failure)
        elif attempt.only_for_leaves and leaves.given_up and attempt.step is not PodStep.FINISHING:
            pod.fail(leaves.given_up, Cause.SITE)
        return leaves

    async def follow(
        self, changed: Callable[[], None], save: Callable[[], Awaitable[None]]
    ) -> None:
        """Keep reading until cancelled. `save` stores the pod's progress, for the leaves to see."""
        clock, pod, was_opened = self._attempt.clock, self._attempt.pod_progress, False
        while True:
            if pod.opened and not was_opened:
                was_opened = True
                await save()
            await self.read()
            changed()
            await clock.rest(clock.now(), 0)

    async def await_result(self) -> LeavesOfPod:
        """Wait until no leaf is being staged or restarted, and fail the pod if one has failed."""
        clock = self._attempt.clock
        while (leaves := await self.read()).step < DeviceStep.VERIFIED:
            if activity.is_worker_shutdown():
                raise worker_stopping_error()
            await clock.rest(clock.now(), 0)
        if leaves.failure and self._attempt.step in (*BEING_CHECKED, PodStep.OUT):
            self._attempt.pod_progress.fail(*leaves.failure)
        return leaves
