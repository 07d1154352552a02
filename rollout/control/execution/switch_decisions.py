"""Give the planner a rollout's Ethernet switches, and record what it decides about them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlalchemy import select

from rollout.control.execution.admission import overrides_freezes
from rollout.control.state.rollout import RolloutRecord
from rollout.control.state.switches import WAITING, claim, set_step, switches_of
from rollout.db.tables import PlanRow, RolloutPodRow, RolloutSwitchRow, SwitchChangeRow, SwitchRow
from rollout.inventory.directives import frozen_switches, pinned_switches, switch_targets
from rollout.inventory.switches import pods_of_leaves
from rollout.model.ethernet import EthernetPlan
from rollout.model.states import BEING_CHECKED, IN_FLIGHT, NOT_OUT_YET, Cause, PodStep
from rollout.planning import actions
from rollout.planning.audit.cost import SLOWED
from rollout.planning.forecast.ethernet import peers_of, plane_view
from rollout.planning.state import FleetState, PlaneKey, PlaneView

_AT_WORK = (PodStep.OUT, PodStep.FINISHING)


class SwitchDecisions:
    """This handles a rollout's switches for the length of one decision."""

    def __init__(self, rollout: RolloutRecord, pods: Sequence[RolloutPodRow]) -> None:
        self._rollout, self._session = rollout, rollout.session
        self._pods = {pod.pod: pod for pod in pods}
        self._results = switches_of(rollout)
        self._leaves = [r for r in self._results if not r.plane and r.step in NOT_OUT_YET]
        self._planes: dict[PlaneKey, list[RolloutSwitchRow]] = defaultdict(list)
        self._pods_of: dict[str, tuple[str, ...]] = {}
        self._claims: dict[str, str | None] = {}
        if self._results:
            self._pods_of = pods_of_leaves(self._session, [leaf.switch for leaf in self._leaves])
            claims = select(SwitchRow.name, SwitchRow.claimed_by)
            claims = claims.where(SwitchRow.claimed_by != rollout.id)
            self._claims = dict(self._session.execute(claims).all())
            self._leave_out_unwanted()

    @property
    def fabrics(self) -> set[str]:
        """Return the fabrics in which it has switches that are still to do."""
        return {r.fabric for r in self._results if r.step in IN_FLIGHT or r.step in WAITING}

    def _leave_out_unwanted(self) -> None:
        """Give up on the waiting switches that an operator or another rollout has since claimed."""
        rollout, session = self._rollout, self._session
        waiting = [result for result in self._results if result.step in WAITING]
        if not waiting:
            return
        excluded = select(SwitchRow.name, SwitchRow.excluded).where(SwitchRow.excluded.is_not(None))
        reasons = {name: f"it is excluded: {why}" for name, why in session.execute(excluded)}
        reasons |= pinned_switches(session) | self._changed_by_others()
        targets = switch_targets(session) if rollout.row.converges else None
        for result in waiting:
            target = targets.get(result.switch) if targets else None
            if result.switch in reasons:
                set_step(rollout, result, PodStep.BLOCKED, reasons[result.switch])
            elif targets is not None and (target is None or target.bundle != result.bundle):
                set_step(
                    rollout, result, PodStep.SKIPPED, f"{result.bundle} is no longer the target"
                )
        self._drop_needless_outages()

    def _changed_by_others(self) -> dict[str, str]:
        rollout, history = self._rollout, SwitchChangeRow
        planned_at = select(PlanRow.created_at).filter_by(id=rollout.id).scalar_subquery()
        query = select(history.switch, history.rollout).join(SwitchRow)
        query = query.where(history.rollout != rollout.id, history.seen_at > planned_at)
        changed = self._session.execute(query.where(SwitchRow.baseline != rollout.row.bundle))
        why = "rollout {} has changed its software since this was planned. Plan again"
        return {n: why.format(by) for n, by in changed if rollout.row.purpose.judges_its_bundle}

    def _drop_needless_outages(self) -> None:
        """Block the waiting pods that were to go out only for leaves that have been given up on."""
        served = {pod for leaf in self._waiting_leaves() for pod in self._pods_of[leaf.switch]}
        for leaf in (leaf for leaf in self._leaves if leaf.step not in NOT_OUT_YET):
            for pod in self._its_pods(leaf):
                is_waiting = pod.step in NOT_OUT_YET - BEING_CHECKED
                if pod.only_for_leaves and is_waiting and pod.pod not in served:
                    reason = f"its leaf {leaf.switch} is {leaf.step}: {leaf.reason}"
                    self._rollout.step(pod, PodStep.BLOCKED, reason)
                    self._rollout.log("pod_blocked", pod=pod.pod, reason=reason)

    def _waiting_leaves(self) -> list[RolloutSwitchRow]:
        leaves = (leaf for leaf in self._leaves if leaf.switch in self._pods_of)
        return [leaf for leaf in leaves if leaf.step in NOT_OUT_YET]

    def _its_pods(self, leaf: RolloutSwitchRow) -> list[RolloutPodRow]:
        return [self._pods[pod] for pod in self._pods_of.get(leaf.switch, ()) if pod in self._pods]

    def add_to(self, state: FleetState) -> None:
        """Add the switches to the planner's input."""
        if not self._results:
            return
        row = self._rollout.row
        state.spine_waves, state.slowed_gpus = row.spine_waves or 0, row.slowed_gpus or 0
        state.waves -= state.spine_waves
        state.switches_in_flight = any(result.step in IN_FLIGHT for result in self._results)
        # A leaf that fails while its pods are out is judged by their quarantine.
        failed = (r for r in self._results if r.step is PodStep.QUARANTINED and not r.accepted)
        if first := min(failed, key=lambda r: r.cause is not Cause.FIRMWARE, default=None):
            state.switch_failure = (
                f"{first.switch} failed: {first.reason}",
                first.cause or Cause.SITE,
            )
        at_work = select(RolloutSwitchRow.fabric, RolloutSwitchRow.plane, RolloutSwitchRow.rollout)
        busy = self._session.execute(at_work.where(RolloutSwitchRow.step.in_(_AT_WORK)).distinct())
        spines_out, leaves_out = dict[str, str](), dict[str, str]()
        for fabric, plane, rollout in busy:
            (spines_out if plane else leaves_out)[fabric] = rollout
        frozen = {} if overrides_freezes(self._rollout) else frozen_switches(self._session)
        self._add_leaves(state, spines_out, frozen)
        if state.spine_waves:
            others = {fabric: by for fabric, by in spines_out.items() if by != row.id}
            state.planes = self._plane_views(state.waves, others | leaves_out, frozen)

    def _add_leaves(
        self, state: FleetState, spines_out: dict[str, str], frozen: dict[str, str]
    ) -> None:
        leaves = self._waiting_leaves()
        for name, peers in peers_of(self._pods_of[leaf.switch] for leaf in leaves).items():
            if name in state.pods and all(peer in state.pods for peer in peers):
                state.pods[name].peers = peers
        for leaf in leaves:
            for view in (state.pods[pod.pod] for pod in self._its_pods(leaf)):
                view.other_rollout = view.other_rollout or self._claims.get(leaf.switch)
                view.frozen = view.frozen or frozen.get(leaf.switch)
                if by := spines_out.get(leaf.fabric):
                    view.frozen = f"waits for rollout {by}, which has spines of its fabric out"

    def _plane_views(
        self, pod_waves: int, busy: dict[str, str], frozen: dict[str, str]
    ) -> list[PlaneView]:
        keys = ("planes", "times", "canary_waves")
        stored = select(*(PlanRow.document["ethernet"][key] for key in keys))
        values = self._session.execute(stored.filter_by(id=self._rollout.id)).one()
        plan = EthernetPlan.model_validate(dict(zip(keys, values, strict=True)))
        spines = [result for result in self._results if result.plane and result.wave]
        canary_waves = range(pod_waves + 1, pod_waves + 1 + plan.canary_waves)
        if self._rollout.row.wave in canary_waves:
            self._replace_lost_canary(spines)
        for spine in spines:
            self._planes[spine.fabric, spine.plane or "", spine.wave].append(spine)
        drained = set(
            self._session.scalars(select(SwitchRow.name).filter_by(drained_by=self._rollout.id))
        )
        views = []
        for key, results in sorted(self._planes.items(), key=lambda each: each[0][::-1]):
            view = plane_view(plan, *key)
            view.is_canary = view.wave in canary_waves
            if by := busy.get(view.fabric):
                view.waits_for = f"waits for rollout {by}, which has switches of its fabric out"
            for result in results:
                self._count(view, result, frozen)
                view.drained |= result.switch in drained
            views.append(view)
        return views

    def _count(self, view: PlaneView, result: RolloutSwitchRow, frozen: dict[str, str]) -> None:
        view.pending += result.step is PodStep.PENDING
        view.preparing += result.step is PodStep.PREPARING
        view.ready += result.step is PodStep.READY
        view.out += result.step is PodStep.OUT
        view.upgraded += result.step is PodStep.UPGRADED and result.out_at is not None
        if result.step not in WAITING:
            return
        if other := self._claims.get(result.switch):
            view.waits_for = f"waits for rollout {other}"
        view.waits_for = frozen.get(result.switch, view.waits_for)
        if result.refused_at and result.refused_since:
            view.refusal, view.refused_at = result.reason, self._rollout.t(result.refused_at)
            view.refused_since = self._rollout.t(result.refused_since)

    def _replace_lost_canary(self, spines: list[RolloutSwitchRow]) -> None:
        """Swap a later spine for a canary that has ended with no restart to judge."""
        wave = self._rollout.row.wave
        own = [spine for spine in spines if spine.wave == wave]
        is_open = any(s.step in IN_FLIGHT or s.step in WAITING or s.out_at for s in own)
        if not own or is_open:
            return
        platform = select(SwitchRow.platform).filter_by(name=own[0].switch).scalar_subquery()
        alike = set(self._session.scalars(select(SwitchRow.name).filter_by(platform=platform)))
        later = (s for s in spines if s.wave > wave and s.step in WAITING and s.switch in alike)
        if spine := min(later, key=lambda spine: spine.wave, default=None):
            spine.wave, own[0].wave = wave, spine.wave

    def journal(self, action: actions.Action) -> None:
        """Record an action that is about switches."""
        rollout = self._rollout
        match action:
            case actions.BlockLeaves(pods, reason):
                for leaf in self._waiting_leaves():
                    its = self._pods_of[leaf.switch]
                    if leaf.step in WAITING and len(its) > 1 and its[0] in pods:
                        set_step(rollout, leaf, PodStep.BLOCKED, reason)
            case actions.PreparePlane(key):
                claim(rollout, _at(PodStep.PENDING, self._planes[key]), PodStep.PREPARING)
            case actions.TakePlaneOut(key):
                spines = _at(PodStep.READY, self._planes[key])
                claim(rollout, spines, PodStep.OUT)
                fabric, plane, wave = key
                rollout.log("plane_out", fabric=fabric, plane=plane, wave=wave, spines=len(spines))
            case actions.RecordSlowdown(gpus):
                rollout.row.slowed_gpus = gpus
                rollout.log(SLOWED, gpus=gpus)

    def follow(self, decision: actions.Decision) -> None:
        """Stage the leaves of the pods being prepared, and take out those whose pods have gone."""
        batches: dict[tuple[PodStep, tuple[str, ...]], list[RolloutSwitchRow]] = defaultdict(list)
        for leaf in (leaf for leaf in self._waiting_leaves() if leaf.step in WAITING):
            pods, names = self._its_pods(leaf), self._pods_of[leaf.switch]
            if leaf.switch in self._claims:
                leaf.reason = f"waits for rollout {self._claims[leaf.switch]}"
            elif len(pods) == len(names) and all(pod.step is PodStep.OUT for pod in pods):
                batches[PodStep.OUT, names].append(leaf)
            elif leaf.step is PodStep.PENDING and any(p.step is PodStep.PREPARING for p in pods):
                batches[PodStep.PREPARING, names].append(leaf)
            elif len(names) == 1 and pods and pods[0].step not in NOT_OUT_YET:
                reason = f"{names[0]} would have to be out, and is {pods[0].step}"
                set_step(self._rollout, leaf, PodStep.BLOCKED, reason)
            else:
                leaf.reason = "waits for its pods to go out"
        for (step, _), leaves in batches.items():
            claim(self._rollout, leaves, step)
        self._drop_needless_outages()
        for key, reason in decision.planes_waiting.items():
            for spine in (s for s in self._planes[key] if s.step in WAITING and not s.refused_at):
                spine.reason = reason


def _at(step: PodStep, results: Iterable[RolloutSwitchRow]) -> list[RolloutSwitchRow]:
    return [result for result in results if result.step is step]
