"""One rollout played out against `decide`, with drawn times in place of devices."""

import heapq
import itertools
from collections.abc import Callable
from copy import copy
from dataclasses import replace

from rollout.model.events import Event, event
from rollout.model.jobs import CHECKPOINT_SECONDS, Job, Replica, ReplicaState
from rollout.model.policy import Policy
from rollout.model.states import PauseCause, PodStep, RolloutState
from rollout.planning import actions
from rollout.planning.board import is_old
from rollout.planning.cost import stop_details
from rollout.planning.decide import decide
from rollout.planning.draws import PodDraw
from rollout.planning.gates import is_late
from rollout.planning.state import FleetState, Move, PodView

# Changes this close together get one decision, as they do from a real rollout's polling.
_TICK = 15.0


class Simulation:
    """A failed gate is counted and resumed at once. Any other pause ends the run."""

    def __init__(
        self, start: FleetState, policy: Policy, draw: Callable[[PodView], PodDraw]
    ) -> None:
        self.state = replace(
            start,
            pods={name: copy(pod) for name, pod in start.pods.items()},
            jobs=[job.model_copy(deep=True) for job in start.jobs],
            moves=[],
        )
        self.policy = policy
        self.now = 0.0
        self.events: list[Event] = []
        self.blocked: dict[str, str] = {}
        self.failed_gates = 0
        self.outcome: RolloutState | None = None
        self._draw = draw
        self._draws: dict[str, PodDraw] = {}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._jobs = {job.name: job for job in self.state.jobs}

    def run(self) -> None:
        for job in self.state.jobs:
            self._play_job(job)
        while self.outcome is None:
            decision = self.decide()
            for action in decision.actions:
                self._apply(action)
            if decision.actions:
                continue
            coming = [when for when, _, _ in self._agenda[:1]]
            if self.state.paused and not decision.in_flight:
                self.outcome = RolloutState.PAUSED
            elif decision.wake_at is not None and not (coming and coming[0] < decision.wake_at):
                self._pass_time(decision.wake_at)
            elif coming:
                self._pass_time(max(coming[0], self.now + _TICK))
            else:
                self.outcome = RolloutState.PAUSED
                self._give_up(decision.waiting, "nothing could free it")

    def decide(self) -> actions.Decision:
        return decide(self.state, self.policy, self.now)

    def after(self, delay: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + delay, next(self._numbers), happen))

    def _pass_time(self, until: float) -> None:
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, happen = heapq.heappop(self._agenda)
            self.state.last_progress = self.now
            happen()
        self.now = until

    def _log(self, name: str, **details: object) -> None:
        self.events.append(event(self.now, name, **details))

    def _give_up(self, waiting: dict[str, str], otherwise: str) -> None:
        for pod in self.state.pods.values():
            if is_old(pod):
                self.blocked[pod.name] = waiting.get(pod.name, otherwise)

    def _play_job(self, job: Job) -> None:
        if job.ends_in is not None:
            self.after(job.ends_in, lambda: self.state.jobs.remove(job))
        for replica in job.replicas:
            if replica.state is ReplicaState.STARTING:
                self._become(replica, ReplicaState.RUNNING, job.restart)
            elif replica.state is ReplicaState.STOPPING:
                self._become(replica, ReplicaState.STOPPED, CHECKPOINT_SECONDS)

    def _become(self, replica: Replica, state: ReplicaState, delay: float) -> None:
        def happen() -> None:
            replica.state = state
            if state is ReplicaState.STOPPED:
                replica.pods = []

        self.after(delay, happen)

    def _apply(self, action: actions.Action) -> None:
        state, pods = self.state, self.state.pods
        match action:
            case actions.Prepare(name):
                self._prepare(pods[name])
            case actions.Close(name):
                pods[name].step, pods[name].closed_at = PodStep.CLOSING, self.now
                self._log("pod_closed", pod=name)
            case actions.Reopen(name):
                self._leave_closing(pods[name], PodStep.READY)
            case actions.NoteIdle(name, gpus):
                self._note_idle(pods[name], gpus)
            case actions.Block(name, reason):
                self._leave_closing(pods[name], PodStep.BLOCKED)
                self.blocked[name] = reason
                self._log("pod_blocked", pod=name, reason=reason)
            case actions.TakeOut(name):
                self._take_out(pods[name])
            case actions.Patch(name):
                self._patch(pods[name])
            case actions.Reserve(name):
                pods[name].holding = pods[name].reserved = True
            case actions.Unreserve(name):
                pods[name].holding = pods[name].reserved = False
            case actions.StopReplica():
                self._stop(action)
            case actions.RepeatStop(move):
                self._move(move).stop_acknowledged = True
            case actions.StartReplica(move, destination):
                self._start(self._move(move), destination)
            case actions.EndMove(move, running):
                self._end(self._move(move), running)
            case actions.Soak(until):
                state.soak_until = until
            case actions.PassGate(wave, evidence):
                self._log("gate", wave=wave, verdict="pass", reason=evidence)
                state.wave, state.wave_opened_at = min(wave + 1, state.waves), self.now
            case actions.Pause(cause, reason):
                self._pause(cause, reason)
            case actions.Finish(outcome):
                self.outcome = outcome

    def _prepare(self, pod: PodView) -> None:
        def ready() -> None:
            pod.step = PodStep.READY

        pod.step = PodStep.PREPARING
        self._draws[pod.name] = self._draw(pod)
        self.after(self._draws[pod.name].prepare, ready)

    def _note_idle(self, pod: PodView, gpus: int) -> None:
        if gpus != pod.idle_gpus:
            pod.idle_gpus = gpus
            self._log("pod_idle", pod=pod.name, gpus=gpus)

    def _leave_closing(self, pod: PodView, step: PodStep) -> None:
        self._note_idle(pod, 0)
        pod.step, pod.closed_at = step, None

    def _take_out(self, pod: PodView) -> None:
        draw = self._draws[pod.name]
        others_spoil_it = not pod.usable and not pod.quarantined

        def back() -> None:
            pod.back_at, pod.upgraded = self.now, not draw.quarantined
            pod.quarantined = draw.quarantined
            pod.usable = draw.usable and not others_spoil_it
            pod.holding = pod.reserved = not draw.quarantined
            pod.step = PodStep.QUARANTINED if draw.quarantined else PodStep.FINISHING
            self._log("pod_quarantined" if draw.quarantined else "pod_back", pod=pod.name)

        def finish() -> None:
            pod.attempted_devices, pod.failed_devices = draw.devices, draw.dead_trays
            if not draw.quarantined:
                pod.step = PodStep.DEGRADED if draw.dead_trays else PodStep.UPGRADED

        self._leave_closing(pod, PodStep.OUT)
        pod.out_at = self.now
        pod.usable = pod.holding = pod.reserved = False
        self._log("pod_out", pod=pod.name)
        drains = any(pod.name in move.origin for move in self.state.moves)
        drain = CHECKPOINT_SECONDS if drains else 0.0
        self.after(drain + draw.out, back)
        self.after(drain + draw.finish, finish)

    def _patch(self, pod: PodView) -> None:
        def done() -> None:
            pod.step, pod.back_at, pod.upgraded = PodStep.UPGRADED, self.now, True
            self._log("pod_upgraded", pod=pod.name)

        pod.step, pod.out_at = PodStep.PATCHING, self.now
        self._log("pod_patching", pod=pod.name)
        self.after(self._draws[pod.name].finish, done)

    def _move(self, number: int) -> Move:
        return next(move for move in self.state.moves if move.id == number)

    def _replica(self, move: Move) -> Replica:
        return next(r for r in self._jobs[move.job].replicas if r.name == move.replica)

    def _stop(self, stop: actions.StopReplica) -> None:
        move = Move(next(self._numbers), **vars(stop), stopped_at=self.now, stop_acknowledged=True)
        self.state.moves.append(move)
        platform = self.state.platforms[move.pool[1]]
        details = stop_details(self._jobs[move.job], len(move.origin), platform)
        self._log("replica_stop", job=move.job, replica=move.replica, move=move.kind, **details)
        self._replica(move).state = ReplicaState.STOPPING
        self._become(self._replica(move), ReplicaState.STOPPED, CHECKPOINT_SECONDS)

    def _start(self, move: Move, pods: list[str]) -> None:
        move.destination, move.started_at = pods, self.now
        replica = self._replica(move)
        replica.pods, replica.state = list(pods), ReplicaState.STARTING
        self._become(replica, ReplicaState.RUNNING, self._jobs[move.job].restart)
        self._log("replica_start", job=move.job, replica=move.replica, pods=pods)

    def _end(self, move: Move, running: bool) -> None:
        self.state.moves.remove(move)
        if not running:
            self._log("replica_gone", job=move.job, replica=move.replica)

    def _pause(self, cause: PauseCause, reason: str) -> None:
        self._log("paused", reason=reason)
        if cause is not PauseCause.GATE:
            self.state.paused = True
            self._give_up({}, reason)
            return
        self.failed_gates += 1
        self.state.accepted_wave = self.state.wave
        for pod in self.state.pods.values():
            finished = pod.back_at is not None and pod.step is not PodStep.FINISHING
            pod.accepted |= finished
            pod.lateness_accepted |= is_late(pod, self.policy.budget.p90, self.now)
