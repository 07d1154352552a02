"""Makes a plan: the waves, the reserves, the forecast and the warnings."""

from collections.abc import Iterator

from rollout.model.events import Event
from rollout.model.plan import BlockedPod, CanaryOutlook, Plan, Reserve, Wave
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.planning.decide.soak import soak_of
from rollout.planning.forecast.canary_outlook import canary_outlook
from rollout.planning.forecast.ethernet import as_planned
from rollout.planning.forecast.forecast import REPAIRS_TAKE, ForecastResult
from rollout.planning.forecast.progress_curve import keep_draw
from rollout.planning.forecast.request import Request, Scenario
from rollout.planning.forecast.sizing import spares_needed
from rollout.planning.forecast.strategies import compare, cost_of_no_staging, meet_deadline
from rollout.planning.forecast.waves import count_spares
from rollout.planning.forecast.with_interruptions import InterruptedForecast

# A plan is read for every `status`, so it must not grow with the scheduler's queue.
_MOST_COSTLY_JOBS = 50


def make_plan(plan_id: str, request: Request, comparing: bool = False) -> tuple[Plan, list[Event]]:
    """Return the plan for a request, and the events of one simulated run of it.

    With `comparing`, the plan also lists the forecasts of other strategies.
    """
    policy, fleet = request.policy, request.fleet
    scenario = Scenario(request)
    result = meet_deadline(scenario)
    interrupted = InterruptedForecast(scenario, result)
    result.forecast.with_interruptions = interrupted.summary()
    state = scenario.opening_state()
    planned = [name for wave in scenario.waves for name in wave]
    blocked = {
        name: request.unfit[name] for name in request.pods_to_upgrade if name in request.unfit
    }
    spares, needed = count_spares(fleet, scenario.index), spares_needed(scenario)
    aim = scenario.tactics.aim
    plan = Plan(
        id=plan_id,
        bundle=request.bundle,
        mode=request.mode,
        purpose=request.purpose,
        devices={pod: names for pod, names in request.devices.items() if pod in planned},
        changes=request.changes,
        paths=request.paths,
        downgrade=request.downgrade,
        basis=request.basis,
        checks=request.checks,
        unchecked=request.unchecked,
        pods=len(planned),
        gpus=sum(request.platforms[fleet[name].pool[1]].gpus for name in planned),
        waves=[Wave(pods=wave) for wave in scenario.waves],
        blocked=[BlockedPod(pod=p, reason=r) for p, r in (blocked | result.blocked).items()],
        costly_jobs=result.costly_jobs[:_MOST_COSTLY_JOBS],
        jobs_ended=sorted(job.job for job in result.costly_jobs if job.is_ended),
        up_to_date=[name for name in request.selected if fleet[name].upgraded],
        reserves=[
            Reserve(
                fabric=pool[0],
                platform=pool[1],
                spares=spares[pool],
                reserve=state.reserves.get(pool, 0),
                needed=needed.get(pool, 0),
            )
            for pool in sorted(state.reserves | needed)
        ],
        staging=request.staging,
        budget_minutes=policy.budget.p90 / 60,
        deadline_hours=None if policy.deadline is None else policy.deadline / 3600,
        aim_hours=None if aim is None else aim / 3600,
        step_times=state.times,
        forecast=result.forecast,
        canary=_canary(scenario, result),
        rollback=request.rollback_targets,
        on_failure=policy.on_failure,
        approve_after=[
            wave for wave in sorted(set(policy.approve_after)) if wave <= state.last_wave
        ],
        comparison=compare(scenario, result) if comparing else [],
        ethernet=request.ethernet
        and as_planned(request.ethernet, scenario.waves, policy, result.fault_free),
        warnings=[
            *request.warnings,
            *cost_of_no_staging(scenario, result),
            *interrupted.warnings(),
            *_warnings(scenario, result),
            *_gate_warnings(scenario, result),
        ],
        draw=keep_draw(scenario, result),
    )
    return plan, result.timeline


def _canary(scenario: Scenario, result: ForecastResult) -> CanaryOutlook | None:
    request = scenario.request
    if not (scenario.waves and request.purpose.judges_its_bundle):
        return None
    soak = soak_of(request.policy, request.purpose, len(scenario.waves))
    return canary_outlook(
        result.canary_load, request.policy, soak, request.mtbi, request.mtbi_source
    )


def _gate_warnings(scenario: Scenario, result: ForecastResult) -> Iterator[str]:
    request, policy, waves = scenario.request, scenario.request.policy, len(scenario.waves)
    in_all = waves + (request.ethernet.spine_waves if request.ethernet else 0)
    if in_all and (beyond := [wave for wave in policy.approve_after if wave > in_all]):
        yield f"approve_after names wave {beyond[0]}, and this plan has {count(in_all, 'wave')}."
    if (
        policy.on_failure == "rollback"
        and request.rollback_targets
        and not request.rollback_targets.possible
    ):
        yield (
            "on_failure is `rollback`, but a rollback is not possible for this plan. "
            "A failure will pause the rollout instead."
        )
    ratio, max_soak = policy.canary.rule_out, policy.canary.max_soak
    if waves and ratio and result.canary_load.hours(ratio, request.mtbi) * 3600 > max_soak:
        yield (
            f"The first wave is not expected to rule out a {ratio}-fold rise within max_soak "
            f"({format_duration(max_soak)}), and will then wait for approval. It needs more pods "
            "that a job can be moved onto, and pods that are not upgraded to compare them with."
        )


def _warnings(scenario: Scenario, result: ForecastResult) -> Iterator[str]:
    request, policy, forecast = scenario.request, scenario.request.policy, result.forecast
    planned = {name for wave in scenario.waves for name in wave}
    if left_out := len(set(request.pods_to_upgrade) - request.unfit.keys() - planned):
        yield (
            f"The last wave is {policy.waves[-1]}, which leaves out "
            f"{count(left_out, 'pod')}. End `waves` with 100% to reach them all."
        )
    named = {pod for job in request.jobs for replica in job.replicas for pod in replica.pods}
    if unknown := sorted(named - request.fleet.keys()):
        yield (
            f"Jobs run on pods that the inventory doesn't have: {some(unknown)}. If those are "
            "other names for pods in the inventory, fix the names first, or busy pods will look "
            "idle."
        )
    if result.draws_paused:
        yield (
            f"In {result.draws_paused} of {forecast.draws} draws the rollout paused for an "
            "operator. The forecast leaves out the time spent paused."
        )
    if forecast.draws_needing_repairs:
        yield (
            f"In {forecast.draws_needing_repairs} of {forecast.draws} draws the rollout ran out "
            "of healthy pods and waited for repairs, which are assumed to last "
            f"{format_duration(REPAIRS_TAKE)} each time. More spares would avoid that."
        )
    if forecast.draws_unfinished:
        yield (
            f"In {forecast.draws_unfinished} of {forecast.draws} draws, faults kept it from "
            "reaching every pod. Those draws count only the work that was done."
        )
    if others := sorted({p.other_rollout for p in request.fleet.values() if p.other_rollout}):
        yield f"The forecast leaves out any wait for the pods that rollout {some(others)} has."
    if policy.deadline is not None and forecast.hours_p90 * 3600 > policy.deadline:
        yield (
            f"No choice of moves meets the deadline of {format_duration(policy.deadline)}, so this "
            "plan is the fastest. `plan --compare` shows what staging, spares or a pause would buy."
        )
    in_the_way = [
        p for p in scenario.index.placed.values() if any(o.name in planned for o in p.pods)
    ]
    if any(placed.immovable for placed in in_the_way):
        yield (
            "Some jobs can't be moved, and are waited for. The forecast assumes that no new job "
            "starts, so with a busy queue the rollout will take longer."
        )
    ramp = policy.limits.power_mw_per_minute
    loads = [
        p.megawatts(request.platforms[p.pods[0].pool[1]]) for p in in_the_way if not p.immovable
    ]
    loads += [request.platforms[platform].megawatts for platform in scenario.samples]
    if ramp and max(loads, default=0) > ramp:
        yield (
            f"A replica or a pod switches {max(loads):.3g} MW at once, which is over "
            f"limits.power_mw_per_minute ({ramp:g}) and can't be split. Each such step goes alone, "
            "and nothing else in its fabric is switched until the average is back under the limit."
        )
