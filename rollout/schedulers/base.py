"""Define what a rollout needs from a scheduler."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Protocol

from rollout.model.documents.site import Check
from rollout.model.interruptions import Interruption, NodeFailure
from rollout.model.jobs import SchedulerContext, Snapshot


class SchedulerError(Exception):
    """The scheduler can't be reached or understood. The call may or may not have taken effect."""


class StartRefusedError(SchedulerError):
    """Nothing was started, because a node is busy, down or held by someone else."""


ReadContext = Callable[[], Awaitable[SchedulerContext]]


class Scheduler(Protocol):
    """A scheduler reports jobs, holds nodes, and stops and starts replicas.

    Every call must be safe to repeat. `op` is an id that stays the same when a stop or start is
    repeated.
    """

    # Its nodes run an agent, such as slurmd or the kubelet, which must be up before their release.
    has_agents: bool = False

    async def state(self) -> Snapshot:
        """Read the jobs, the holds and the nodes that are down. This changes nothing."""

    async def state_of(self, pods: Sequence[str], nodes: Sequence[str]) -> Snapshot:
        """Read who holds these pods' nodes, which are down, and what runs on them.

        The rest may be left out, and so may the jobs' terms.
        """
        return await self.state()

    async def advance_pending(self) -> None:
        """Continue any work that the last `state` showed to be half done. This is called often."""
        await self.tend()

    async def interruptions(self, since: datetime) -> Sequence[Interruption | NodeFailure] | None:
        """List the interruptions since then, or return None if they are not reported."""

    async def hold(self, nodes: Sequence[str], label: str) -> set[str]:
        """Keep new work off these nodes. A node that someone else holds stays theirs.

        A reserved label marks nodes as healthy and ready for a replica. A node whose agent is down
        keeps its maintenance hold instead, and those nodes are returned.
        """

    async def reserve_until(self, nodes: Sequence[str], label: str, free_in: float) -> None:
        """Keep off one pod's nodes any new job that would still run in `free_in` seconds."""
        await self.close(nodes, label, free_in)

    async def release(self, nodes: Sequence[str], label: str) -> set[str]:
        """Lift the holds that have exactly this label (the "own holds only" rule).

        Returns the nodes that stay held because their agents are down.
        """

    async def stop(self, op: str, job: str, replica: str) -> None:
        """Make a replica checkpoint and stop, and keep it stopped."""

    async def start(
        self,
        op: str,
        job: str,
        replica: str,
        pods: Sequence[str],
        nodes: Sequence[str],
        holder: str,
    ) -> None:
        """Start a stopped replica on these nodes, and lift the holder's reservations on them."""

    async def tell_owner(self, job: str, notice: str) -> None:
        """Write one line in a job's own record, in place of our last. An empty one removes it."""
        return

    async def end(self, job: str) -> None:
        """End a job for good, giving it the warning that the scheduler usually gives.

        The caller has checked that a rule or the job's owner allows this.
        """
        raise SchedulerError(f"this scheduler can't end {job}")

    async def describe_moves(self, jobs: Sequence[str]) -> dict[str, str]:
        """Return `Job.on_move` for these jobs, if it is too slow to find out in `state`."""
        return {}

    async def check_settings(self, nodes: Sequence[str]) -> list[Check]:
        """Check the scheduler's settings and our rights, for `doctor`. `nodes` are the fleet's."""
        return []

    # Schedulers written for the first release override these two names, so the defaults call them.

    async def tend(self) -> None:
        """Do nothing by default. This is the former name of `advance_pending`."""
        return

    async def close(self, nodes: Sequence[str], label: str, free_in: float) -> None:
        """Hold the nodes at once by default. This is the former name of `reserve_until`."""
        await self.hold(nodes, label)
