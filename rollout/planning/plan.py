"""Making a plan: the waves, the reserves and the forecast."""

from dataclasses import dataclass, field, replace

from rollout.model.events import Event
from rollout.model.jobs import Job
from rollout.model.plan import BlockedPod, Plan, Reserve, Wave
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.release import Release
from rollout.model.states import Mode, PodStep, RolloutState
from rollout.model.text import count, some
from rollout.planning.draws import Dice, Work
from rollout.planning.forecast import DRAWS, simulate, summarise, work_for
from rollout.planning.simulation import Simulation
from rollout.planning.state import FleetState, PodView
from rollout.planning.waves import count_spares, cut_waves


@dataclass
class Request:
    bundle: str
    release: Release
    policy: Policy
    platforms: dict[str, Platform]
    fleet: dict[str, PodView]
    jobs: list[Job]
    selected: list[str]  # those not `upgraded` need the bundle
    unfit: dict[str, str]  # pods that the inventory already shows can't be upgraded, and why
    mode: Mode = Mode.OUTAGE
    shelves_in_a_rack: dict[str, int] = field(default_factory=dict)  # the most, by platform
    checks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def staging(self) -> bool:
        return self.policy.stage_while_running and self.mode is Mode.OUTAGE

    @property
    def work(self) -> dict[str, Work]:
        return {
            name: work_for(
                self.release, platform, self.staging, self.shelves_in_a_rack.get(name, 0)
            )
            for name, platform in self.platforms.items()
        }


def opening_state(request: Request, waves: list[list[str]]) -> FleetState:
    pods = {
        name: replace(request.fleet[name], step=PodStep.PENDING, wave=number)
        for number, wave in enumerate(waves, start=1)
        for name in wave
    }
    pods |= {name: pod for name, pod in request.fleet.items() if name not in pods}
    spares = count_spares(request.fleet, request.jobs)
    reserves = {pool: request.policy.training.reserve_of(n) for pool, n in spares.items()}
    return FleetState(
        pods,
        request.platforms,
        request.jobs,
        reserves,
        waves=max(len(waves), 1),
        in_place=request.mode is not Mode.OUTAGE,
    )


def make_plan(plan_id: str, request: Request) -> tuple[Plan, list[Event]]:
    """The plan, and the timeline of one draw of its forecast."""
    work, policy, fleet = request.work, request.policy, request.fleet
    needy = [name for name in request.selected if not fleet[name].upgraded]
    fit = [name for name in needy if name not in request.unfit]
    waves = cut_waves(fleet, fit, request.jobs if request.mode is Mode.OUTAGE else [], policy)
    state = opening_state(request, waves)
    runs = [simulate(state, work, policy, Dice(seed)) for seed in range(DRAWS)]
    fault_free = simulate(state, work, policy, Dice(0, faults=False))

    planned = [name for wave in waves for name in wave]
    blocked = {name: request.unfit[name] for name in needy if name in request.unfit}
    spares = count_spares(fleet, request.jobs)
    plan = Plan(
        id=plan_id,
        bundle=request.bundle,
        mode=request.mode,
        checks=request.checks,
        pods=len(planned),
        gpus=sum(request.platforms[fleet[name].pool[1]].gpus for name in planned),
        waves=[Wave(pods=wave) for wave in waves],
        blocked=[BlockedPod(pod=p, reason=r) for p, r in (blocked | fault_free.blocked).items()],
        up_to_date=[name for name in request.selected if fleet[name].upgraded],
        reserves=[
            Reserve(fabric=pool[0], platform=pool[1], spares=spares[pool], reserve=reserve)
            for pool, reserve in sorted(state.reserves.items())
        ],
        staging=request.staging,
        budget_minutes=policy.budget.p90 / 60,
        forecast=summarise(runs, fault_free),
        warnings=_warnings(request, len(fit) - len(planned), runs),
    )
    return plan, runs[0].events


def _warnings(request: Request, left_out: int, runs: list[Simulation]) -> list[str]:
    warnings = list(request.warnings)
    if left_out:
        warnings.append(
            f"The last wave is {request.policy.waves[-1]}, which leaves out "
            f"{count(left_out, 'pod')}. End `waves` with 100% to reach them all."
        )
    named = {pod for job in request.jobs for replica in job.replicas for pod in replica.pods}
    if unknown := sorted(named - request.fleet.keys()):
        warnings.append(
            f"Jobs run on pods that the inventory doesn't have: {some(unknown)}. If those are "
            "other names for pods that it has, mend that first: busy pods would look idle."
        )
    if paused := sum(run.failed_gates > 0 or run.outcome is RolloutState.PAUSED for run in runs):
        warnings.append(
            f"In {paused} of {len(runs)} draws the rollout paused for an operator. "
            "The forecast leaves out the time spent paused."
        )
    return warnings
