"""What a rollout needs from a scheduler. Every call can be repeated safely."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

from rollout.model.interruptions import Interruption
from rollout.model.jobs import Snapshot


class SchedulerError(Exception):
    """It can't be reached or understood. The call may or may not have taken effect."""


class StartRefusedError(SchedulerError):
    """A node is busy, down or held by someone else. Nothing was started."""


class Scheduler(Protocol):
    async def state(self) -> Snapshot: ...

    async def interruptions(self, since: datetime) -> list[Interruption] | None:
        """None if it doesn't report them."""

    async def hold(self, nodes: Sequence[str], label: str) -> None:
        """Start nothing new on them. A node that someone else holds stays theirs."""

    async def release(self, nodes: Sequence[str], label: str) -> None:
        """Lift the holds that have exactly this label."""

    async def stop(self, op: str, job: str, replica: str) -> None:
        """Have it checkpoint and stop, and keep it stopped."""

    async def start(
        self,
        op: str,
        job: str,
        replica: str,
        pods: Sequence[str],
        nodes: Sequence[str],
        holder: str,
    ) -> None:
        """Start it on these nodes, lifting the holder's reservations on them."""
