"""Build the planner's view of the fleet, from the inventory and a snapshot of the scheduler."""

import math
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.plans.scope import scope_of
from rollout.db.tables import ClaimRow, HoldRow, PodRow, RolloutPodRow, RolloutRow
from rollout.inventory.layout import at_least, layout_of
from rollout.model.jobs import Job, Snapshot, reserved_label
from rollout.model.platform import Platform
from rollout.model.states import HoldPurpose, Mode, PodStep
from rollout.planning.decide.move_groups import ends_in
from rollout.planning.state import PodView
from rollout.telemetry.job_overrides import mark_ready_to_end
from rollout.telemetry.placement import Placing


@dataclass
class Nodes:
    """This lists one pod's compute trays, by their names in the scheduler."""

    fit: list[str] = field(default_factory=list)  # healthy, up, and free of others' holds
    reservable: list[str] = field(default_factory=list)
    reserved: list[str] = field(default_factory=list)  # ours, according to SQL or the scheduler


class Fleet:
    """A fleet holds the pods, nodes and jobs that concern one rollout, as it sees them.

    `rollout` is None when a plan is being made, and the fleet then has them all.
    """

    def __init__(
        self,
        session: Session,
        snapshot: Snapshot,
        platforms: dict[str, Platform],
        rollout: RolloutRow | None,
    ) -> None:
        self.platforms = platforms
        self.pods: dict[str, PodView] = {}
        self.nodes: dict[str, Nodes] = {}
        self._snapshot = snapshot
        self._id = rollout.id if rollout else None
        # Work in place needs a pod's claim, but not its nodes.
        self._in_place = rollout is not None and rollout.mode is not Mode.OUTAGE
        self._labels = (rollout.holder, reserved_label(rollout.holder)) if rollout else ()
        layout = layout_of(session)
        self.size = len(layout.trays)
        out = select(RolloutPodRow.pod).where(
            RolloutPodRow.step == PodStep.OUT, RolloutPodRow.rollout != self._id
        )
        out_elsewhere = set(session.scalars(out))
        # A pod that has been handed to repair is held, but counts against no limit.
        counted = PodRow.quarantined_by.is_not(None) & PodRow.handed_off.is_(None)
        quarantined = set(session.scalars(select(PodRow.name).where(counted)))
        if rollout:
            names, jobs = scope_of(session, rollout, layout, snapshot)
            names |= {name for name in out_elsewhere | quarantined if name in layout.trays}
        else:
            names, jobs = set(layout.trays), snapshot.jobs

        holds = select(HoldRow.node, HoldRow.rollout, HoldRow.purpose)
        found = session.execute(holds.where(at_least(HoldRow.pod, names)))
        self._recorded_holds = {node: (owner, purpose) for node, owner, purpose in found}
        self._marked = {*self._recorded_holds, *snapshot.holds, *snapshot.closed, *snapshot.down}
        placing = Placing(layout, platforms, snapshot.nodes)
        self.jobs = placing.on_pods(mark_ready_to_end(session, jobs))
        # When each pod's jobs that can't be moved will all have ended. One that we may end could
        # go at any time, so no other job can be let in to finish before it.
        self.free_in: dict[str, float] = {}
        for job in self.jobs:
            leaves_in = math.inf if job.ready_to_end or job.end_after is not None else ends_in(job)
            for pod in () if job.movable else (pod for r in job.replicas for pod in r.pods):
                self.free_in[pod] = max(self.free_in.get(pod, 0.0), leaves_in)

        claims = dict(session.execute(select(ClaimRow.pod, ClaimRow.rollout)).all())
        on_bundle = select(PodRow.name).where(at_least(PodRow.name, names))
        upgraded = set(
            session.scalars(on_bundle.filter_by(baseline=rollout.bundle)) if rollout else ()
        )
        for name in sorted(names):
            view = self.pods[name] = PodView(
                name,
                layout.pools[name],
                upgraded=name in upgraded,
                quarantined=name in quarantined,
                out_elsewhere=name in out_elsewhere,
                other_rollout=claims.get(name) if claims.get(name) != self._id else None,
            )
            self.nodes[name] = self._classify_nodes(view, layout.trays[name])

    def job(self, name: str) -> Job:
        return next(job for job in self.jobs if job.name == name)

    def _classify_nodes(self, view: PodView, names: list[str]) -> Nodes:
        """Return which of a pod's nodes are usable or reserved, and update `view` to match."""
        is_unmarked = self._marked.isdisjoint(names)  # as most are, in a large fleet
        nodes = Nodes(list(names), list(names)) if is_unmarked else Nodes()
        view.reserved = not is_unmarked
        for node in () if is_unmarked else names:
            owner, purpose = self._recorded_holds.get(node, (self._id, None))
            label = self._snapshot.holds.get(node)
            if label is None and self.free_in.get(view.name, math.inf) < math.inf:
                label = self._snapshot.closed.get(node)
            # Our maintenance hold that has no record may be on a half-upgraded tray.
            if purpose is HoldPurpose.UNHEALTHY or (purpose is None and label in self._labels[:1]):
                continue
            if owner != self._id:
                view.other_rollout = view.other_rollout if self._in_place else owner
                continue
            if purpose is HoldPurpose.WORK:
                continue
            if purpose is HoldPurpose.RESERVED or label in self._labels:
                nodes.reserved.append(node)
            if label is None or label in self._labels:
                nodes.reservable.append(node)
                view.reserved &= purpose is not None and label in self._labels[1:]
                if node not in self._snapshot.down:
                    nodes.fit.append(node)
        view.holding = bool(nodes.reserved)
        platform = self.platforms[view.pool[1]]
        view.trays_lost = platform.compute_trays - len(nodes.fit)
        enough = len(nodes.fit) >= platform.trays_needed
        view.usable = enough and not view.quarantined and not view.out_elsewhere
        return nodes
