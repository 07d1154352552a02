"""Place and lift our holds in Slurm.

A node under maintenance is drained, with our label as the reason. Other holds are reservations.
"""

import asyncio
import getpass
import math
import time
from collections.abc import Collection, Sequence

from rollout.files.site import SchedulerSettings
from rollout.model.jobs import holder_label, holder_of, is_our_label
from rollout.model.text import some
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.slurm.commands import Commands
from rollout.schedulers.slurm.nodes import (
    REBOOTED,
    Node,
    Reservation,
    Use,
    batches,
    holds_of,
    read_nodes,
    read_reservations,
    reservation_name,
)

_GONE = "Requested reservation is invalid"
# Slurm says these of a user who has no association, where accounting enforces them.
_NO_ASSOCIATION = ("Invalid account", "Invalid user")
_TRIAL_STARTS_IN = 300 * 86_400  # so far off that no job is planned around it
# Real seconds between polls of resumed nodes. It is short, because a pod's release waits for them.
_POLL_INTERVAL = 0.5


class Holds:
    """This changes holds. Slurm has no compare-and-swap, so it reads just before each change."""

    def __init__(self, commands: Commands, settings: SchedulerSettings) -> None:
        self._commands = commands
        self._settings = settings
        self._user = settings.user or getpass.getuser()
        self.lock = asyncio.Lock()

    async def read(
        self, names: Collection[str] | None = None
    ) -> tuple[dict[str, Node], list[Reservation]]:
        """Read the reservations, and these nodes or else all."""
        reservations = await self._reservations()
        return await read_nodes(self._commands, names), reservations

    async def _reservations(self) -> list[Reservation]:
        return await read_reservations(self._commands, self._settings.not_holds)

    async def hold(self, names: Sequence[str], label: str) -> set[str]:
        """Place or relabel a hold, as `Scheduler.hold` says. The new one goes on first."""
        holder = holder_of(label)
        async with self.lock:
            nodes, reservations = await self.read(names)
            others = {n for r in reservations if r.holder not in (None, holder) for n in r.nodes}
            known = {name for name in names if name in nodes}
            if label != holder:
                await self._move_into(Use.KEPT, known - others, holder, reservations)
            elif is_our_label(label):
                holds = holds_of(nodes, reservations)
                theirs = {name for name in known if holder_of(holds.get(name, label)) != holder}
                await self._drain({n for n in known - theirs if not nodes[n].drained_for}, label)
                await self._move_into(Use.HELD, theirs - others, holder, reservations)
                await self.remove(known - theirs, [r for r in reservations if r.holder == holder])
            if is_our_label(label):
                await self._confirm_held(known)
        return await self._resume(known, holder, nodes) if label != holder else set()

    async def _confirm_held(self, names: set[str]) -> None:
        """Raise SchedulerError unless Slurm now shows a hold on each node, ours or another's."""
        if free := sorted(names - holds_of(*await self.read(names)).keys()):
            raise SchedulerError(f"Slurm accepted our hold on {some(free)}, and doesn't show it")

    async def reserve_until(self, names: Sequence[str], label: str, real_seconds: float) -> None:
        """Replace our holds with a maintenance reservation that starts in `real_seconds`."""
        async with self.lock:
            nodes, reservations = await self.read(names)
            known, holder = {name for name in names if name in nodes}, holder_of(label)
            if known:
                name = reservation_name(holder, Use.CLOSED)
                await self.reserve(name, known, "MAINT", starts_in=math.ceil(real_seconds))
                if name not in {each.name for each in await self._reservations()}:
                    raise SchedulerError(f"Slurm accepted the reservation {name}, and lacks it")
                await self.remove(known, [r for r in reservations if r.holder == holder])

    async def release(self, names: Sequence[str], label: str) -> set[str]:
        """Lift our holds, as `Scheduler.release` says, and read back that they have gone."""

        def ours(reservations: list[Reservation]) -> list[Reservation]:
            return [r for r in reservations if r.holder and r.label == label and r.nodes & wanted]

        wanted = set(names)
        async with self.lock:
            nodes, reservations = await self.read(names)
            if held := ours(reservations):
                await self.remove(wanted, held)
                if left := ours(await self._reservations()):
                    raise SchedulerError(f"Slurm still has our reservation {left[0].name}")
        return await self._resume({name for name in names if name in nodes}, label, nodes)

    async def _move_into(
        self, use: Use, names: set[str], holder: str, reservations: list[Reservation]
    ) -> None:
        """Reserve the nodes for this use, and take them out of our other reservations."""
        ours = [r for r in reservations if r.holder == holder and r.use is not Use.START]
        for batch in batches(names.difference(*(r.nodes for r in ours if r.use is use))):
            await self.reserve(reservation_name(holder, use), batch.split(","), "OVERLAP")
        await self.remove(names, [r for r in ours if r.use is not use])

    async def reserve(
        self, name: str, nodes: Collection[str], flag: str, starts_in: int = 0, user: str = ""
    ) -> None:
        """Make a reservation for a job's `user`, or else one that no job is meant to use."""
        create = [
            *("scontrol", "create", "reservation", f"ReservationName={name}"),
            f"StartTime=now+{starts_in}" if starts_in > 0 else "StartTime=now",
            *("Duration=infinite", f"Flags=IGNORE_JOBS,{flag}", f"Nodes={','.join(sorted(nodes))}"),
        ]
        try:
            await self._commands.run(*create, f"Users={user or self._user}")
        except SchedulerError as error:
            if user or not any(words in str(error) for words in _NO_ASSOCIATION):
                raise
            await self._commands.run(*create, "Users=root")  # who always has an association
            self._user = "root"

    async def try_reserving(self, node: str) -> str:
        """Make a reservation and delete it again, and return the user that it was for."""
        name = reservation_name(holder_label("doctor"), Use.TRIAL)
        await self.reserve(name, [node], "OVERLAP", starts_in=_TRIAL_STARTS_IN)
        await self._commands.run("scontrol", "delete", f"ReservationName={name}")
        return self._user

    async def remove(self, names: set[str], reservations: list[Reservation]) -> None:
        """Take the nodes out of these reservations, and delete any that becomes empty.

        If two workers rewrite one list at once, the worst result is a visible hold on too many
        nodes.
        """
        for each in reservations:
            if each.use is not Use.START and each.nodes & names:
                rest, which = ",".join(sorted(each.nodes - names)), f"ReservationName={each.name}"
                change = ("update", which, f"Nodes={rest}") if rest else ("delete", which)
                await self._commands.run("scontrol", *change, ignore=[_GONE])

    async def _drain(self, names: set[str], reason: str) -> None:
        for batch in batches(names):
            await self._commands.run(
                "scontrol", "update", f"NodeName={batch}", "State=DRAIN", f"Reason={reason}"
            )

    async def _resume(self, names: set[str], reason: str, nodes: dict[str, Node]) -> set[str]:
        """Resume the nodes that are drained for `reason`, and return those whose slurmd is down.

        Slurm resumes a dead node too, but gives it no job until it answers. So this waits for each
        node, and drains it again if it stays silent.
        """
        ours = {
            name for name in names if reason in (nodes[name].drained_for, nodes[name].our_drain)
        }
        # Resuming a node would cancel someone's request to reboot it.
        away = {name for name in ours if nodes[name].is_silent or nodes[name].awaits_reboot}
        waiting = ours - away
        gives_up = time.monotonic() + self._settings.agent_answers_within
        while waiting:
            # Slurm may notice our power cycle only now, and take the node down for it.
            down = {name for name in waiting if nodes[name].drained_for in (reason, REBOOTED)}
            if time.monotonic() > gives_up:
                ours = {n for n in waiting if nodes[n].drained_for in (None, REBOOTED)}
                await self._drain(ours, reason)
                break
            for batch in batches(down):
                resume = ("scontrol", "update", f"NodeName={batch}", "State=RESUME")
                await self._commands.run(*resume, ignore=["Invalid node state"])
            await asyncio.sleep(_POLL_INTERVAL)
            nodes = await read_nodes(self._commands, waiting)
            waiting = {
                name
                for name in waiting & nodes.keys()
                if nodes[name].is_silent or nodes[name].drained_for in (reason, REBOOTED)
            }
        return away | waiting
