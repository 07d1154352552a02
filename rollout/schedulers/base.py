"""What a rollout needs from a scheduler. Every call can be repeated safely."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Protocol

from rollout.model.interruptions import Interruption, NodeFailure
from rollout.model.jobs import SchedulerContext, Snapshot


class SchedulerError(Exception):
    """It can't be reached or understood. The call may or may not have taken effect."""


class StartRefusedError(SchedulerError):
    """A node is busy, down or held by someone else. Nothing was started."""


ReadContext = Callable[[], Awaitable[SchedulerContext]]


class Scheduler(Protocol):
    # Its nodes run an agent, which must be back before they are.
    has_agents: bool = False

    async def state(self) -> Snapshot:
        """It only reads."""

    async def advance_pending(self) -> None:
        """Take further what the last `state` showed to be half done. It is called often."""
        await self.tend()

    async def interruptions(self, since: datetime) -> Sequence[Interruption | NodeFailure] | None:
        """None if it doesn't report them."""

    async def hold(self, nodes: Sequence[str], label: str) -> set[str]:
        """Start nothing new on them. A node that someone else holds stays theirs.

        Returns those that stay held for work and not as reserved, since their agents are away.
        """

    async def reserve_until(self, nodes: Sequence[str], label: str, free_in: float) -> None:
        """Start nothing on one pod's nodes that would still be running by then."""
        await self.close(nodes, label, free_in)

    async def release(self, nodes: Sequence[str], label: str) -> set[str]:
        """Lift the holds that have exactly this label. Returns those whose agents are away."""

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

    # Schedulers written for the first release override these two names, so the defaults call them.

    async def tend(self) -> None:
        """The former name of `advance_pending`."""
        return

    async def close(self, nodes: Sequence[str], label: str, free_in: float) -> None:
        """The former name of `reserve_until`. By default it holds the nodes at once."""
        await self.hold(nodes, label)
