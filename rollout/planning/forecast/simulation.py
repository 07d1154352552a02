"""Simulates one rollout with the real planner, using sampled times in place of devices."""

import heapq
import itertools
import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace

from rollout.model.events import Event, event
from rollout.model.interruptions import Comparison
from rollout.model.jobs import CHECKPOINT_SECONDS, Job, Replica, ReplicaState
from rollout.model.policy import Policy
from rollout.model.states import NOT_OUT_YET, PauseCause, PodStep, RolloutState
from rollout.planning import actions
from rollout.planning.audit.cost import SLOWED, stop_details
from rollout.planning.audit.job_events import ending_details, wanted_details
from rollout.planning.decide.advance import stalled_since
from rollout.planning.decide.decide import decide
from rollout.planning.decide.index import FleetIndex
from rollout.planning.decide.rate_limits import power_change_ends
from rollout.planning.decide.soak import yet_to_rule_out
from rollout.planning.forecast.canary_outlook import Load, load_of
from rollout.planning.forecast.sampling import PodDraw
from rollout.planning.gates.canary import ASSUMED_GPU_HOURS_BETWEEN
from rollout.planning.gates.failures import is_late
from rollout.planning.state import (
    FleetState,
    GateInputs,
    Move,
    PlaneView,
    PodView,
    PowerChange,
    Wanted,
)

# Changes this close together get one decision, as they do from a real rollout's polling.
TICK = 30.0
# The time assumed for moving replicas onto the canary. It covers the default checkpoint and
# restart, which take 11 minutes.
_LOADING = 900.0


class Simulation:
    """Runs `decide` in a loop, applies its actions, and skips ahead to the next change.

    A failed gate is counted and resumed at once, and approval is given at once. Any other pause
    ends the run, unless `repairs_take` is set and there are damaged pods to repair.
    """

    def __init__(
        self,
        start: FleetState,
        policy: Policy,
        draw: Callable[[PodView], PodDraw],
        gpu_hours_between: float = ASSUMED_GPU_HOURS_BETWEEN,
    ) -> None:
        self.state = replace(
            start,
            pods={name: pod.copy() for name, pod in start.pods.items()},
            jobs=[],
            moves=[],
            wanted={},
            power_changes=[],
            uploads_until={},
            planes=[replace(plane) for plane in start.planes],
            gate_inputs=GateInputs(probed_at=math.inf),
        )
        self.index = FleetIndex(self.state, policy.budget.p90)
        self.policy = policy
        self.now = 0.0
        self.events: list[Event] = []
        self.blocked: dict[str, str] = {}
        self.failed_gates = 0
        self.repairs_take: float | None = None  # None: damaged pods are never repaired
        self.repairs = 0
        self._damaged: list[PodView] = []
        self.outcome: RolloutState | None = None
        self.canary_load = Load()  # at the first gate
        self._gpu_hours_between = gpu_hours_between
        self._draw = draw
        self._draws: dict[str, PodDraw] = {}
        self._planes = {plane.key: plane for plane in self.state.planes}
        self._scheduled: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._ends_at: dict[str, float] = {}
        for job in start.jobs:
            self.submit(job.model_copy(update={"replicas": [copy(r) for r in job.replicas]}))

    def run(self) -> None:
        while self.outcome is None:
            decision = self.decide()
            for action in decision.actions:
                self.apply(action)
            if decision.actions:
                continue
            state = self.state
            state.stalled_since = stalled_since(decision, state.stalled_since, self.now)
            if self.repairs_take and self._damaged and (state.paused or decision.stalled):
                self._repair(self.repairs_take)
                continue
            coming = [when for when, _, _ in self._scheduled[:1]]
            if self.state.paused and not decision.in_flight:
                self.outcome = RolloutState.PAUSED
            elif decision.wake_at is not None and not (coming and coming[0] < decision.wake_at):
                self._pass_time(decision.wake_at)
            elif coming:
                self._pass_time(max(coming[0], self.now + TICK))
            else:
                self.outcome = RolloutState.PAUSED
                self._give_up(decide(self.state, self.policy, self.now).waiting, "nothing frees it")

    def decide(self) -> actions.Decision:
        return decide(self.state, self.policy, self.now, self.index, explain=False)

    def after(self, delay: float, happen: Callable[[], None]) -> None:
        """Schedule `happen` to be called after `delay` simulated seconds."""
        heapq.heappush(self._scheduled, (self.now + delay, next(self._numbers), happen))

    def pod(self, name: str) -> PodView:
        """Return a pod for the caller to change, and mark it as changed in the index."""
        self.index.touch(pod := self.state.pods[name])
        return pod

    def log(self, name: str, **details: object) -> None:
        self.events.append(event(self.now, name, **details))

    def submit(self, job: Job) -> None:
        self.state.jobs.append(job)
        self.index.add_job(job)
        if job.ends_in is not None:
            self._ends_at[job.name] = self.now + job.ends_in
            self.after(job.ends_in, lambda: self.end(job))
        for replica in job.replicas:
            if replica.state is ReplicaState.STARTING:
                self._become(job, replica, ReplicaState.RUNNING, job.restart)
            elif replica.state is ReplicaState.STOPPING:
                self._become(job, replica, ReplicaState.STOPPED, CHECKPOINT_SECONDS)

    def end(self, job: Job) -> None:
        if job.name in self.index.jobs:
            self.state.jobs = [other for other in self.state.jobs if other is not job]
            self.index.remove_job(job)
            self._ends_at.pop(job.name, None)

    def _pass_time(self, until: float) -> None:
        while self._scheduled and self._scheduled[0][0] <= until:
            self.now, _, happen = heapq.heappop(self._scheduled)
            self.state.last_progress = self.now
            happen()
        self.now = until
        for name, ends_at in self._ends_at.items():
            self.index.jobs[name].ends_in = ends_at - until

    def _repair(self, seconds: float) -> None:
        """Simulate an operator who repairs the damaged pods and resumes the rollout."""
        self._pass_time(self.now + seconds)
        self.repairs += 1
        for pod in self._damaged:
            self.index.touch(pod)
            pod.step, pod.trays_lost, pod.quarantined = PodStep.UPGRADED, 0, False
            pod.usable = pod.upgraded = pod.accepted = True
        self._damaged = []
        self.blocked = {
            p: why for p, why in self.blocked.items() if p in self.index.at[PodStep.BLOCKED]
        }
        self.state.paused, self.state.stalled_since = False, None
        self.state.last_progress = self.now
        self.log("resumed")

    def _give_up(self, waiting: dict[str, str], otherwise: str) -> None:
        for pod in self.state.pods.values():
            if pod.step in NOT_OUT_YET:
                self.blocked[pod.name] = waiting.get(pod.name, otherwise)

    def _become(self, job: Job, replica: Replica, state: ReplicaState, delay: float) -> None:
        def happen() -> None:
            replica.state = state
            if state is ReplicaState.STOPPED:
                replica.pods = []
                self.index.update_placement(job, replica)

        self.after(delay, happen)

    def apply(self, action: actions.Action) -> None:
        state = self.state
        match action:
            case actions.Reserve(name):
                pod = self.pod(name)
                pod.holding = pod.reserved = True
            case actions.Unreserve(name):
                pod = self.pod(name)
                pod.holding = pod.reserved = False
            case actions.Prepare(name):
                self._prepare(self.pod(name))
            case actions.TakeOut(name):
                self._take_out(self.pod(name))
            case actions.Close(name):
                pod = self.pod(name)
                pod.step, pod.closed_at = PodStep.CLOSING, self.now
                self.log("pod_closed", pod=name)
            case actions.Reopen(name):
                self._leave_closing(self.pod(name), PodStep.READY)
                self.log("pod_reopened", pod=name)
            case actions.RecordIdle(name, gpus):
                self._record_idle(self.pod(name), gpus)
            case actions.WantPod(name):
                state.pods[name].wanted_at = self.now
            case actions.WantJob(name, pods):
                self._tell_owner(self.index.jobs[name], pods)
            case actions.ReleaseJob(name):
                del state.wanted[name]
                self.log("job_released", job=name)
            case actions.EndJob(name, pods):
                self._end_job(self.index.jobs[name], pods)
            case actions.Block(name, reason):
                self._leave_closing(self.pod(name), PodStep.BLOCKED)
                self.blocked[name] = reason
                self.log("pod_blocked", pod=name, reason=reason)
            case actions.Patch(name):
                self._patch(self.pod(name))
            case actions.StopReplica():
                self._stop(action)
            case actions.RepeatStop(move):
                self.move(move).stop_acknowledged = True
            case actions.StartReplica(move, destination):
                self._start(self.move(move), destination)
            case actions.EndMove(move, running):
                self._end(self.move(move), running)
            case actions.RecordPowerChange(fabric, megawatts):
                limit = self.policy.limits.power_mw_per_minute or megawatts
                recent = [
                    change
                    for change in state.power_changes
                    if power_change_ends(change, limit) > self.now
                ]
                state.power_changes = [*recent, PowerChange(fabric, self.now, megawatts)]
            case actions.BookUploads(fabric, until):
                state.uploads_until[fabric] = until
            case actions.Soak(until):
                state.soak_until = until
                self._rule_out_in_time()
            case actions.RecordLoaded(name):
                self.pod(name).was_loaded = True
            case actions.BlockLeaves(pods, reason):
                self._block_leaves(pods, reason)
            case actions.PreparePlane(key):
                self._prepare_plane(self._planes[key])
            case actions.TakePlaneOut(key):
                self._take_plane_out(self._planes[key])
            case actions.RecordSlowdown(gpus):
                state.slowed_gpus = gpus
                self.log(SLOWED, gpus=gpus)
            case actions.PassGate(wave, evidence, has_results):
                state.canary_wave += not has_results
                if wave == state.canary_wave:
                    self.canary_load = load_of(state, self.index)
                state.soak_until = None
                self.log("gate", wave=wave, verdict="pass", reason=evidence)
                state.wave, state.wave_opened_at = min(wave + 1, state.last_wave), self.now
            case actions.Pause(cause, reason):
                self._pause(cause, reason)
            case actions.Finish(outcome):
                self.outcome = outcome
                self.log("ended", state=outcome)

    def _block_leaves(self, pods: tuple[str, ...], reason: str) -> None:
        self.log("leaves_blocked", pods=list(pods), reason=reason)
        for pod in map(self.pod, pods):
            pod.peers = ()
            if pod.only_for_peers and pod.step in NOT_OUT_YET:
                self.apply(actions.Block(pod.name, f"its leaf is blocked: {reason}"))

    def _prepare_plane(self, plane: PlaneView) -> None:
        def ready() -> None:
            plane.preparing, plane.ready = 0, plane.preparing
            self._count_planes()

        plane.pending, plane.preparing = 0, plane.pending
        self._count_planes()
        self.after(plane.staging_takes, ready)

    def _take_plane_out(self, plane: PlaneView) -> None:
        def back() -> None:
            plane.out, plane.upgraded = 0, plane.out
            self._count_planes()
            self.log("plane_back", fabric=plane.fabric, plane=plane.plane)

        plane.ready, plane.out = 0, plane.ready
        self._count_planes()
        self.log("plane_out", fabric=plane.fabric, plane=plane.plane, wave=plane.wave)
        self.after(plane.takes, back)

    def _count_planes(self) -> None:
        self.state.switches_in_flight = any(p.preparing or p.out for p in self.state.planes)

    def _tell_owner(self, job: Job, pods: list[str]) -> None:
        wanted = self.state.wanted.setdefault(job.name, Wanted(self.now, job.end_after))
        wanted.end_after, wanted.told_at = job.end_after, self.now
        self.log("job_wanted", **wanted_details(job, pods))
        self.log("job_told", job=job.name, end_after=job.end_after)

    def _end_job(self, job: Job, pods: list[str]) -> None:
        wanted = self.state.wanted[job.name]
        wanted.end_requested_at, wanted.end_requests = self.now, wanted.end_requests + 1
        self.log("job_ending", **ending_details(job, pods))
        self.log("job_ended", job=job.name)
        self.after(CHECKPOINT_SECONDS, lambda: self.end(job))

    def _rule_out_in_time(self) -> None:
        """Schedule the canary's verdict, assuming that the canary is never interrupted."""
        ratio = yet_to_rule_out(self.state, self.policy)

        def rule_out() -> None:
            self.state.gate_inputs.comparison = Comparison(ruled_out=ratio)

        def once_loaded() -> None:
            hours = load_of(self.state, self.index).hours(ratio or 0, self._gpu_hours_between)
            if hours * 3600 < self.policy.canary.max_soak:
                self.after(hours * 3600, rule_out)

        if ratio:
            self.after(_LOADING, once_loaded)

    def _uploading(self, pod: PodView) -> float:
        return max(self.state.uploads_until.get(pod.pool[0], 0.0) - self.now, 0.0)

    def _prepare(self, pod: PodView) -> None:
        staged = self.policy.stage_while_running and not self.state.in_place

        def ready() -> None:
            self.pod(pod.name).step = PodStep.READY
            self.log("pod_staged" if staged else "pod_checked", pod=pod.name)

        pod.step = PodStep.PREPARING
        draw = self._draws[pod.name] = self._draw(pod)
        self.after(draw.prepare + (self._uploading(pod) if staged else 0.0), ready)

    def _record_idle(self, pod: PodView, gpus: int) -> None:
        if gpus != pod.idle_gpus:
            pod.idle_gpus = gpus
            self.log("pod_idle", pod=pod.name, gpus=gpus)

    def _leave_closing(self, pod: PodView, step: PodStep) -> None:
        self._record_idle(pod, 0)
        pod.step, pod.closed_at = step, None

    def _take_out(self, pod: PodView) -> None:
        draw = self._draws[pod.name]
        stays_unusable = not pod.usable and not pod.quarantined

        def back() -> None:
            self.index.touch(pod)
            pod.back_at, pod.upgraded = self.now, not draw.quarantined
            pod.quarantined = draw.quarantined
            pod.usable = draw.usable and not stays_unusable
            pod.trays_lost += draw.dead_trays
            pod.holding = pod.reserved = not draw.quarantined
            pod.step = PodStep.QUARANTINED if draw.quarantined else PodStep.FINISHING
            self.log("pod_quarantined" if draw.quarantined else "pod_back", pod=pod.name)

        def finish() -> None:
            self.index.touch(pod)
            pod.attempted_devices, pod.failed_devices = draw.devices, draw.dead_trays
            self._damaged += [] if draw.usable else [pod]
            if not draw.quarantined:
                pod.step = PodStep.DEGRADED if draw.dead_trays else PodStep.UPGRADED

        self._leave_closing(pod, PodStep.OUT)
        pod.out_at = self.now
        pod.usable = pod.holding = pod.reserved = False
        self.log("pod_out", pod=pod.name)
        drain = CHECKPOINT_SECONDS if pod.name in self.index.occupants else 0.0
        delay = max(drain, self._uploading(pod))
        # A shared leaf's links are all back only once each of its pods is.
        out = max((self._draws[name].out for name in pod.peers), default=draw.out)
        pod.peers = ()
        self.after(delay + out, back)
        self.after(delay + max(draw.finish, out), finish)

    def _patch(self, pod: PodView) -> None:
        def done() -> None:
            self.index.touch(pod)
            pod.step, pod.back_at, pod.upgraded = PodStep.UPGRADED, self.now, True
            self.log("pod_upgraded", pod=pod.name)

        pod.step, pod.out_at = PodStep.PATCHING, self.now
        self.log("pod_patching", pod=pod.name)
        self.after(self._uploading(pod) + self._draws[pod.name].finish, done)

    def move(self, number: int) -> Move:
        return next(move for move in self.state.moves if move.id == number)

    def _replica(self, move: Move) -> tuple[Job, Replica]:
        job = self.index.jobs[move.job]
        return job, next(replica for replica in job.replicas if replica.name == move.replica)

    def _stop(self, stop: actions.StopReplica) -> None:
        fields = {name: value for name, value in vars(stop).items() if name != "late_by"}
        move = Move(next(self._numbers), **fields, stopped_at=self.now, stop_acknowledged=True)
        self.state.moves.append(move)
        job, replica = self._replica(move)
        self.log("replica_stop", **stop_details(stop, job, self.state.platforms[move.pool[1]]))
        replica.state = ReplicaState.STOPPING
        self._become(job, replica, ReplicaState.STOPPED, CHECKPOINT_SECONDS)

    def _start(self, move: Move, pods: list[str]) -> None:
        move.destination, move.started_at = pods, self.now
        job, replica = self._replica(move)
        replica.pods, replica.state = list(pods), ReplicaState.STARTING
        self.index.update_placement(job, replica)
        self._become(job, replica, ReplicaState.RUNNING, job.restart)
        self.log("replica_start", job=move.job, replica=move.replica, pods=pods)

    def _end(self, move: Move, running: bool) -> None:
        self.state.moves.remove(move)
        self.log(
            "replica_running" if running else "replica_gone", job=move.job, replica=move.replica
        )

    def _pause(self, cause: PauseCause, reason: str) -> None:
        self.log("paused", cause=cause, reason=reason)
        if cause is PauseCause.APPROVAL:
            self.log("resumed")
            self.state.approved_wave = self.state.wave
            return
        if not cause.has_evidence:
            self.state.paused = True
            self._give_up({}, reason)
            return
        self.log("resumed")
        self.failed_gates += 1
        self.state.accepted_wave = self.state.wave
        for pod in self.state.pods.values():
            if pod.out_at is not None and not pod.accepted:
                self.index.touch(pod)
                pod.accepted = pod.back_at is not None and pod.step is not PodStep.FINISHING
                pod.lateness_accepted |= is_late(pod, self.policy.budget.p90, self.now)
