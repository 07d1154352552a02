"""Making a plan: the waves, the reserves and the forecast."""

from dataclasses import dataclass, replace

from rollout.model.bundle import Bundle
from rollout.model.events import Event
from rollout.model.jobs import Job
from rollout.model.plan import BlockedPod, Plan, Reserve, Wave
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.states import PodStep, RolloutState
from rollout.model.text import count, some
from rollout.planning.draws import Dice
from rollout.planning.forecast import DRAWS, simulate, summarise
from rollout.planning.simulation import Simulation
from rollout.planning.state import FleetState, PodView
from rollout.planning.waves import count_spares, cut_waves


@dataclass
class Request:
    bundle: Bundle
    policy: Policy
    platforms: dict[str, Platform]
    fleet: dict[str, PodView]
    jobs: list[Job]
    selected: list[str]  # those not `upgraded` need the bundle
    unfit: dict[str, str]  # pods that the inventory already shows can't be upgraded, and why


def opening_state(request: Request, waves: list[list[str]]) -> FleetState:
    pods = {
        name: replace(request.fleet[name], step=PodStep.PENDING, wave=number)
        for number, wave in enumerate(waves, start=1)
        for name in wave
    }
    pods |= {name: pod for name, pod in request.fleet.items() if name not in pods}
    spares = count_spares(request.fleet, request.jobs)
    reserves = {pool: request.policy.training.reserve_of(n) for pool, n in spares.items()}
    return FleetState(pods, request.platforms, request.jobs, reserves, waves=max(len(waves), 1))


def make_plan(plan_id: str, request: Request) -> tuple[Plan, list[Event]]:
    """The plan, and the timeline of one draw of its forecast."""
    bundle, policy, fleet = request.bundle, request.policy, request.fleet
    needy = [name for name in request.selected if not fleet[name].upgraded]
    fit = [name for name in needy if name not in request.unfit]
    waves = cut_waves(fleet, fit, request.jobs, policy)
    state = opening_state(request, waves)
    runs = [simulate(state, bundle, policy, Dice(seed)) for seed in range(DRAWS)]
    fault_free = simulate(state, bundle, policy, Dice(0, faults=False))

    planned = [name for wave in waves for name in wave]
    blocked = {name: request.unfit[name] for name in needy if name in request.unfit}
    spares = count_spares(fleet, request.jobs)
    plan = Plan(
        id=plan_id,
        bundle=bundle.name,
        pods=len(planned),
        gpus=sum(request.platforms[fleet[name].pool[1]].gpus for name in planned),
        waves=[Wave(pods=wave) for wave in waves],
        blocked=[BlockedPod(pod=p, reason=r) for p, r in (blocked | fault_free.blocked).items()],
        up_to_date=[name for name in request.selected if fleet[name].upgraded],
        reserves=[
            Reserve(fabric=pool[0], platform=pool[1], spares=spares[pool], reserve=reserve)
            for pool, reserve in sorted(state.reserves.items())
        ],
        staging=policy.stage_while_running,
        budget_minutes=policy.budget.p90 / 60,
        forecast=summarise(runs, fault_free),
        warnings=_warnings(request, len(fit) - len(planned), runs),
    )
    return plan, runs[0].events


def _warnings(request: Request, left_out: int, runs: list[Simulation]) -> list[str]:
    warnings = []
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
