"""Read Slurm's nodes and reservations, and work out who holds each node."""

import re
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase

from rollout.model.jobs import holder_label, is_our_label, reserved_label
from rollout.schedulers.slurm.commands import Commands, expand, instant

# sinfo merges nodes that agree in the fields asked for. StateLong is there only to keep them apart.
_FIELDS = ["NodeList", "StateComplete", "StateLong", "PartitionName", "Features"]
_FIELDS += ["TimeStamp", "Reason"]
# Linux allows 128 KiB in one argument, which fits this many names of up to 64 characters.
_NODES_PER_COMMAND = 2000
_OUT_OF_SERVICE = {"drain", "down", "fail"}
_SILENT = {"not_responding", "unknown", "future", "invalid_reg", "inval", "reboot_issued"}
_SILENT |= {"powered_down", "powering_up", "powering_down"}
_BUSY = {"allocated", "mixed", "completing", "blocked"}
_REBOOTING = {"reboot_requested", "reboot_issued"}
REBOOTED = "Node unexpectedly rebooted"
# From 23.02, Slurm adds its own remarks to a node's reason. These ones name no fault.
_REMARKS = ("Not responding", REBOOTED, "reboot issued", "reboot complete", "reboot timed out")


@dataclass(slots=True)
class Node:
    flags: frozenset[str]
    partitions: set[str]
    features: str
    reason: str
    since: str

    @property
    def our_drain(self) -> str | None:
        """Return the label of our drain on the node, unless someone has added a fault to it."""
        # Without accounting, 24.11 leaves our reason on a node that we have resumed.
        if "drain" not in self.flags or not is_our_label(self.reason):
            return None
        label, *added = self.reason.split(" : ")
        return label if set(added).issubset(_REMARKS) else None

    @property
    def awaits_reboot(self) -> bool:
        """Return whether someone has asked Slurm to reboot the node, which may lift any drain."""
        return not self.flags.isdisjoint(_REBOOTING)

    @property
    def drained_for(self) -> str | None:
        """Return why the node is out of service, whoever did it, or None if it is in service.

        Slurm's own reasons count too, since our drain would overwrite them.
        """
        if self.awaits_reboot:
            return "a pending reboot"
        if self.flags.isdisjoint(_OUT_OF_SERVICE):
            return None
        theirs = self.reason.partition(" : ")[2] if is_our_label(self.reason) else self.reason
        return self.our_drain or theirs or "a drain"

    @property
    def is_silent(self) -> bool:
        return bool(self.flags & _SILENT)

    @property
    def is_down(self) -> bool:
        """Return whether the node is down, unless it is only waiting for us to resume it.

        After a reboot that we caused, Slurm shows it as `down` until then.
        """
        return self.is_silent or ("down" in self.flags and not self.our_drain)

    @property
    def is_busy(self) -> bool:
        return bool(self.flags & _BUSY)


class Use(StrEnum):
    """This says what one of our reservations is for. The value is part of its name."""

    KEPT = "kept"  # keeps queued jobs off healthy nodes
    HELD = "held"  # keeps a node held if someone else lifts their drain on it
    CLOSED = "closed"  # starts when its pod's jobs end
    START = "start"  # gives its nodes to one job
    TRIAL = "trial"  # lasts for a moment, to see whether we may make one


@dataclass(frozen=True)
class Reservation:
    name: str
    nodes: frozenset[str]
    is_active: bool
    starts_at: float
    holder: str | None  # None: it is someone else's
    use: Use | None
    detail: str  # the job of a START

    @property
    def label(self) -> str | None:
        if self.holder is None:
            return f"the reservation {self.name}"
        labels = {Use.HELD: self.holder, Use.START: None, Use.TRIAL: None}
        return labels.get(self.use or Use.KEPT, reserved_label(self.holder))


def reservation_name(holder: str, use: Use, detail: str = "") -> str:
    """Make a name for a new reservation.

    Each hold gets its own, so that two workers never rewrite the same list to add to it.
    """
    rollout = holder.removeprefix(holder_label(""))
    return f"rollout_{rollout}_{use}_{detail or secrets.token_hex(4)}"


def batches(nodes: Collection[str]) -> Iterator[str]:
    """Yield comma-separated lists of the nodes, each short enough for one command."""
    names = sorted(nodes)
    for start in range(0, len(names), _NODES_PER_COMMAND):
        yield ",".join(names[start : start + _NODES_PER_COMMAND])


async def read_nodes(commands: Commands, names: Collection[str] | None = None) -> dict[str, Node]:
    """Read every node, or those with these names that Slurm knows.

    Each row covers the alike nodes of one partition. With -N, 28,000 nodes take over a minute.
    """
    nodes: dict[str, Node] = {}
    for only in [[]] if names is None else [[f"--nodes={batch}"] for batch in batches(names)]:
        for row in await commands.table(["sinfo", "--all", *only], _FIELDS):
            flags = frozenset(re.findall(r"[a-z_]+", row["StateComplete"].lower()))
            for name in expand.__wrapped__(row["NodeList"]):  # too changeable to cache
                node = Node(flags, set(), row["Features"], row["Reason"], row["TimeStamp"])
                nodes.setdefault(name, node).partitions.add(row["PartitionName"])
    return nodes


async def read_reservations(commands: Commands, not_holds: list[str]) -> list[Reservation]:
    """Read every reservation, except other people's that match a pattern in `not_holds`."""
    reservations = []
    for line in (await commands.run("scontrol", "-o", "show", "reservation")).split("\n"):
        if not (head := re.match(r"ReservationName=(.*?) StartTime=(\S+) ", line)):
            continue
        # Newer releases end with a comment, which may look like fields. The first of each stands.
        fields = dict(reversed(re.findall(r" (\w+)=(\S*)", line[head.end() - 1 :])))
        ours = re.fullmatch(rf"rollout_(.+)_({'|'.join(Use)})_(\w+)", head[1])
        if ours or not any(fnmatchcase(head[1], glob) for glob in not_holds):
            reservations.append(
                Reservation(
                    name=head[1],
                    nodes=expand(fields.get("Nodes", "")),
                    is_active=fields.get("State") == "ACTIVE",
                    starts_at=instant(head[2]) or 0.0,
                    holder=holder_label(ours[1]) if ours else None,
                    use=Use(ours[2]) if ours else None,
                    detail=ours[3] if ours else "",
                )
            )
    return reservations


async def read_blocks(commands: Commands) -> list[frozenset[str]]:
    """Read the nodes of each block of `topology/block`."""
    shown = await commands.run("scontrol", "show", "topology")
    return [expand(nodes) for nodes in re.findall(r"^BlockName=.*? Nodes=(\S+)", shown, re.M)]


def holds_of(nodes: dict[str, Node], reservations: list[Reservation]) -> dict[str, str]:
    """Map each held node to its hold's label. If it has two, someone else's is the one shown."""
    labels = [(n, r.label) for r in reservations if r.is_active and r.label for n in r.nodes]
    labels += [(name, node.drained_for) for name, node in nodes.items() if node.drained_for]
    return dict(sorted(labels, key=lambda each: not is_our_label(each[1])))
