"""Stand in for a scheduler on a fleet that runs no jobs."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime

from rollout.model.interruptions import Interruption
from rollout.model.jobs import Snapshot
from rollout.schedulers.base import Scheduler, SchedulerError


class NoScheduler(Scheduler):
    """This reports no jobs, and reports our own stored holds as the only ones."""

    def __init__(self, ledger: Callable[[], Awaitable[dict[str, str]]]) -> None:
        self._ledger = ledger

    async def state(self) -> Snapshot:
        return Snapshot(jobs=[], holds=await self._ledger(), down=set())

    async def interruptions(self, since: datetime) -> list[Interruption] | None:
        return None

    async def hold(self, nodes: Sequence[str], label: str) -> set[str]:
        return set()

    async def release(self, nodes: Sequence[str], label: str) -> set[str]:
        return set()

    async def stop(self, op: str, job: str, replica: str) -> None:
        raise SchedulerError(f"{job} can't be stopped: scheduler.kind is none")

    async def start(
        self,
        op: str,
        job: str,
        replica: str,
        pods: Sequence[str],
        nodes: Sequence[str],
        holder: str,
    ) -> None:
        raise SchedulerError(f"{job} can't be started: scheduler.kind is none")
