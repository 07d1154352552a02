"""Simulates other ways to run a rollout, to meet a deadline or to compare with the plan."""

from collections.abc import Iterator
from dataclasses import replace

from rollout.model.plan import Forecast, Strategy
from rollout.model.policy import Policy
from rollout.model.states import Mode, Purpose
from rollout.model.text import count, some
from rollout.planning.forecast.forecast import ForecastResult, run_forecast
from rollout.planning.forecast.request import Request, Scenario
from rollout.planning.forecast.sizing import spares_needed
from rollout.planning.forecast.waves import count_spares
from rollout.planning.forecast.with_interruptions import InterruptedForecast
from rollout.planning.state import MoveKind, PodView, Tactics

# Shares of the deadline to aim at, tried in turn. Aiming at the deadline itself may miss it,
# because a move's own estimate leaves out gates and windows.
_AIMS = (1.0, 0.9, 0.8, 0.65, 0.5, 0.0)
# Half as many as for the plan itself, since a comparison simulates many strategies.
_DRAWS_TO_COMPARE = 10
_PATIENCE_HOURS = (0, 6, 12, 24)
_WITHOUT_SPARES = Tactics(
    moves=frozenset({MoveKind.ROTATE, MoveKind.PAUSE}), stand_ins=False, together=False
)


def meet_deadline(scenario: Scenario) -> ForecastResult:
    """Forecast the cheapest tactics whose P90 meets the deadline, or else the fastest.

    It sets `scenario.tactics` to the ones that it chose.
    """
    tried = [(scenario.tactics, run_forecast(scenario))]
    deadline = scenario.request.policy.deadline
    if deadline is None:
        return tried[0][1]
    for share in _AIMS if tried[0][1].forecast.moves else ():
        if tried[-1][1].forecast.hours_p90 * 3600 <= deadline:
            break
        scenario.tactics = Tactics(aim=deadline * share)
        tried.append((scenario.tactics, run_forecast(scenario)))

    def badness(result: ForecastResult) -> tuple[int, float, float]:
        overrun = max(result.forecast.hours_p90 * 3600 - deadline, 0)
        return (
            len(result.blocked) + result.forecast.draws_unfinished,
            overrun,
            result.forecast.lost_gpu_hours,
        )

    scenario.tactics, best = min(tried, key=lambda each: badness(each[1]))
    return best


def compare(scenario: Scenario, own: ForecastResult) -> list[Strategy]:
    """Return the plan's own forecast, followed by that of each other strategy."""

    def row(name: str, forecast: Forecast, blocked: dict[str, str]) -> Strategy:
        return Strategy(name=name, forecast=forecast, pods_blocked=len(blocked))

    rows = [row("this plan", own.forecast, own.blocked)]
    for name, other in _alternatives(scenario) if scenario.waves else ():
        other.paces = {platform: sample.pace for platform, sample in scenario.samples.items()}
        result = run_forecast(other, _DRAWS_TO_COMPARE)
        rows.append(row(name, result.forecast, result.blocked))
    if not (own.forecast.moves and scenario.request.purpose is Purpose.UPGRADE):
        return rows
    rows[0].patience_hours = scenario.request.policy.training.patience / 3600
    for hours in (each for each in _PATIENCE_HOURS if each != rows[0].patience_hours):
        other = Scenario(
            _with(scenario.request, training={"patience": f"{hours}h"}), scenario.tactics
        )
        other.samples = scenario.samples
        result = run_forecast(other, _DRAWS_TO_COMPARE)
        result.forecast.with_interruptions = InterruptedForecast(other, result).summary()
        rows.append(row(f"patience of {hours}h", result.forecast, result.blocked))
        rows[-1].patience_hours = hours
    return rows


def cost_of_no_staging(scenario: Scenario, own: ForecastResult) -> Iterator[str]:
    """Yield a warning with the cost, if the policy asks for staging that some devices lack."""
    request, refusals = scenario.request, []
    for platform in scenario.samples if request.staging and scenario.waves else ():
        for work, pods in request.works(platform).items():
            kinds = {"compute": work.tray, "switch": work.switch}
            targets = [
                f"{k} {i.target}" for k, each in kinds.items() for i in each if i.is_refused_staging
            ]
            if targets:
                refusals.append(
                    f"{count(pods, f'{platform} pod')} can't stage {', '.join(targets)}"
                )
    if not refusals:
        return
    able = Scenario(request.able_to_stage(), scenario.tactics)
    able.paces = {platform: sample.pace for platform, sample in scenario.samples.items()}
    ours, theirs = own.forecast, run_forecast(able, _DRAWS_TO_COMPARE).forecast
    figures = [
        ("the pod P90 would be {} min", "pod_p90_minutes", "g"),
        ("the rollout would take {} h", "hours_p50", ",.1f"),
        ("it would lose {} GPU-hours", "lost_gpu_hours", ",.0f"),
    ]
    gains = []
    for sentence, name, form in figures:
        staged, unstaged = (format(getattr(each, name), form) for each in (theirs, ours))
        gains += [f"{sentence.format(staged)} and not {unstaged}"] if staged != unstaged else []
    yield (
        f"{some(refusals)}, so those images are written after the drain. The forecast includes "
        f"that. With staging, {', and '.join(gains) or 'it would be the same'}."
    )


def _alternatives(scenario: Scenario) -> Iterator[tuple[str, Scenario]]:
    request = scenario.request
    may_pause = {"training": {"allow_pause": True}}
    no_waiting = {"allow_pause": True, "patience": "0s"}
    usual = _with(request, reset_controllers_while_running=False, training=no_waiting)
    usual.mode = Mode.OUTAGE
    name = "usual practice: no spares, no staging, one image after another"
    yield name, Scenario(usual, _WITHOUT_SPARES, as_usual=True)
    if request.mode is not Mode.OUTAGE:
        return
    other_way = _with(request, stage_while_running=not request.staging)
    yield f"{'without' if request.staging else 'with'} staging", Scenario(other_way)

    move_groups = [group for group in scenario.index.group_on.values() if not group.immovable]
    if any(group.immovable for group in scenario.index.group_on.values()):
        everything = {"pods_closing": "100%", "pods_out": "100%", "pods_staging": "100%"}
        at_once = _with(request, waves=["100%"], canary={"pods": []}, limits=everything)
        yield "close every pod at once, no waves", Scenario(at_once)
    if not move_groups:
        return
    yield "no spares", Scenario(_with(request, **may_pause), _WITHOUT_SPARES)
    if any(placed.job.spare_replicas for group in set(move_groups) for placed in group.members):
        swaps = Tactics(moves=frozenset({MoveKind.SWAP, MoveKind.PARTIAL_SWAP}))
        yield "swaps and partial swaps alone", Scenario(request, swaps)
    paused = _with(
        request,
        waves=["100%"],
        canary={"pods": []},
        stage_while_running=True,
        training={"allow_pause": True, "spare_reserve": 0},
        limits={"pods_out": "100%", "pods_staging": "100%"},
    )
    hurry = replace(_WITHOUT_SPARES, aim=0.0, together=True)
    yield "pause the jobs: staged, no waves, all at risk at once", Scenario(paused, hurry)
    yield from _with_more_spares(scenario)


def _with_more_spares(scenario: Scenario) -> Iterator[tuple[str, Scenario]]:
    request, needed = scenario.request, spares_needed(scenario)
    have = count_spares(request.fleet, scenario.index)
    short = max((needed[pool] - have[pool] for pool in needed), default=0)
    doubled = max([2, *(have[pool] for pool in needed)])
    for more in sorted({max(short, 1), doubled, 2 * doubled}) if needed else ():
        # A tab can't be in a real pod's name.
        added = [PodView(f"\t{pool} {n}", pool) for pool in needed for n in range(more)]
        larger = replace(
            request,
            fleet=request.fleet | {pod.name: pod for pod in added},
            selected=request.selected + [pod.name for pod in added],
        )
        each = f" in each fabric and platform ({len(added)} in all)" if len(needed) > 1 else ""
        yield f"{count(more, 'more spare')}{each}", Scenario(larger, scenario.tactics)


def _with(request: Request, **changes: object) -> Request:
    """Return a copy of the request with these policy settings changed."""
    settings = request.policy.model_dump(mode="json")
    for key, value in changes.items():
        settings[key] = settings[key] | value if isinstance(value, dict) else value
    return replace(request, policy=Policy.model_validate(settings))
