"""Shows a plan in the terminal."""

import math
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from rollout.model.documents.rollouts import RepairPreview
from rollout.model.plan import CostlyJob, Forecast, Plan, PodTimes, Strategy
from rollout.model.states import Mode
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.planning.forecast.sampling import ENOUGH_RECORDED
from rollout.report.switches import ethernet_facts, spine_waves
from rollout.report.text import facts, grouped, hours, minutes, plain, table

_WITHOUT_MOVES = {
    Mode.OUTAGE: "no job is stopped",
    Mode.LIVE: "none: controllers are reset under the running jobs",
    Mode.REPAIR: "none: only this tray is cycled",
    Mode.VERIFY: "none: nothing is written or powered",
}
_MOST_JOBS = 5
_TO_ALLOW_ROLLBACK = (
    "A rollback flashes the earlier firmware, so it needs a bundle of that firmware that is not "
    "banned. Add one with `rollout bundle add`, run `rollout inventory scan`, and plan again. "
    "A new bundle's manifest can also name one in `rollback_to`."
)
_BELOW_FLOOR = "A device refuses firmware below its security floor, even when it is forced."
_MOST_CHANGES = 30


def _checks(plan: Plan) -> list[tuple[str, object]]:
    checks = [("" if n else "Checks", check) for n, check in enumerate(plan.checks)]
    gaps = [
        ("" if n else "Unchecked", plain(gap, "yellow")) for n, gap in enumerate(plan.unchecked)
    ]
    return [*checks, *gaps]


def repair_view(repair: RepairPreview) -> RenderableType:
    plan, device, serial = repair.plan, repair.device, repair.serial
    rows: list[tuple[str, object]] = [
        ("Device", f"{device.name}, in {device.pod}"),
        (
            "Serial",
            serial if device.serial in (None, serial) else f"{serial}, in place of {device.serial}",
        ),
    ]
    if repair.has_new_identity:
        rows.append(("Identity", "its new certificate or host key will be trusted"))
    if repair.takes_over:
        rows.append(("Hold", f"{repair.takes_over}'s, which is lifted once it is verified"))
    rows += [("Baseline", plan.bundle)]
    rows += [
        ("", f"{name}: {repair.versions.get(name) or '?'} to {to[0]}")
        for name, to in repair.changes.items()
    ]
    if plan.mode is Mode.REPAIR:
        return facts([*rows, ("Moves", _WITHOUT_MOVES[plan.mode]), *_checks(plan)])
    return Group(
        facts(rows), "", plain("This needs its whole pod out of service."), plan_view(plan)
    )


def verify_view(pod: str, layers: list[str], plan: Plan) -> RenderableType:
    warnings = [("Warning", plain(warning, "yellow")) for warning in plan.warnings]
    return facts([("Pod", pod), ("Against", " + ".join(layers)), *_checks(plan), *warnings])


def _canary(plan: Plan) -> list[tuple[str, object]]:
    canary, lines = plan.canary, []
    if canary is None:
        return []
    fold = canary.rules_out
    power = f"enough to rule out a {fold}-fold rise" if fold else "too little to rule out a rise"
    if not canary.control_gpus:
        lines.append(
            "no job runs on pods that are not upgraded, so interruptions can't be compared"
        )
    else:
        soak = f"soaks for {hours(canary.soak_hours)}" if canary.soak_hours else "has no soak"
        running = count(canary.running_gpus, "GPU")
        lines.append(f"the first wave runs jobs on {running} and {soak}")
        lines.append(f"that is {power} in interruptions")
    stricter = [
        f"{pod_hours:,.0f} pod-hours for a {ratio}-fold rise"
        for ratio, pod_hours in canary.pod_hours_to_rule_out.items()
        if ratio < (canary.rules_out or math.inf)
    ]
    if stricter:
        lines.append(f"training needed to meet canary.rule_out: {', '.join(stricter)}")
        lines.append(
            f"these figures use the {canary.source} rate of one interruption every "
            f"{canary.gpu_hours_between_interruptions:,.0f} GPU-hours"
        )
    lines += [f"probes at each gate: {', '.join(canary.probes)}"] * bool(canary.probes)
    waves = ", ".join(map(str, plan.approve_after))
    lines += [f"waits for approval after wave {waves}"] * bool(waves)
    return [("" if index else "Canary", line) for index, line in enumerate(lines)]


def _rollback(plan: Plan) -> list[tuple[str, object]]:
    if plan.rollback is None:
        return []
    if not plan.rollback.possible:
        why = f"not possible: {plan.rollback.reason}."
        advice = _BELOW_FLOOR if plan.rollback.below_floor else _TO_ALLOW_ROLLBACK
        return [("Rollback", plain(why, "yellow")), ("", plain(advice, "yellow"))]
    is_automatic = plan.on_failure == "rollback"
    when = "automatically if a gate fails" if is_automatic else "with `rollout rollback`"
    return [("Rollback", f"possible, to {some(plan.rollback.to)}, {when}")]


def _paths(plan: Plan) -> list[tuple[str, object]]:
    def way(via: list[str]) -> str:
        return f"through {', then '.join(via)}, in one outage" if via else "straight to the bundle"

    return [
        ("" if index else "Paths", f"{some(path.pods, 3)}: {way(path.via)}")
        for index, path in enumerate(plan.paths)
    ]


def changes_view(plan: Plan) -> RenderableType:
    """Show each component's change. Downgrades come first, so that none is cut off."""
    changes = sorted(plan.changes, key=lambda change: change.direction != "down")
    rows = (
        (c.component, c.old or "not known", c.to, f"{c.devices:,}", c.direction)
        for c in changes[:_MOST_CHANGES]
    )
    shown = table(("Component", "From", "To", "Devices", "Direction"), rows)
    more = len(changes) - _MOST_CHANGES
    return Group(shown, f"There are {more:,} more in --json.") if more > 0 else shown


def _moves(forecast: Forecast) -> str:
    return ", ".join(
        count(n, kind.replace("_", " ").replace("rotate", "rotation"))
        for kind, n in forecast.moves.items()
    )


def _no_moves(plan: Plan) -> str:
    if plan.costly_jobs:
        return "none: the jobs in the way can't be moved"
    return _WITHOUT_MOVES[plan.mode]


def _costly_jobs(jobs: list[CostlyJob]) -> Iterator[tuple[str, object]]:
    for job in jobs[:_MOST_JOBS]:
        costs = {
            f"blocks {count(job.pods_blocked, 'pod')}": job.pods_blocked,
            f"idles {job.idle_gpu_hours:,.0f} GPU-hours": round(job.idle_gpu_hours),
            f"is waited for {hours(job.delay_hours)}": True,
            "and is then ended": job.is_ended,
        }
        whose = f" ({job.owner})" if job.owner else ""
        yield "Job", f"{job.job}{whose} {', '.join(cost for cost, has in costs.items() if has)}"
        ways = {
            "a rule in scheduler.rules": job.rule,
            "its owner": job.owner_command,
            "an operator": job.operator_command,
        }
        yield from (("", f"{who} can free it: {how}") for who, how in ways.items() if how)
    if len(jobs) > _MOST_JOBS:
        yield "", "There are more such jobs in --json."


def _duration(plan: Plan) -> Text:
    forecast, deadline = plan.forecast, plan.deadline_hours
    text = f"{hours(forecast.hours_p50)} (P50), {hours(forecast.hours_p90)} (P90)"
    if deadline is None:
        return plain(text)
    style = "bold red" if forecast.hours_p90 > deadline else ""
    return plain(f"{text}, against a deadline of {hours(deadline)}", style)


def _with_interruptions(forecast: Forecast) -> list[tuple[str, object]]:
    found = forecast.with_interruptions
    if found is None or not any(forecast.restarts.values()):
        return []
    figures = (
        f"with interruptions, {hours(found.hours_p50)} and {found.lost_gpu_hours:,.0f} GPU-hours, "
        f"with training stopped for {found.minutes_training_stopped:,.0f} min"
    )
    rate = f"that uses the {found.source} rate of one every {found.mtbi:,.0f} GPU-hours"
    if found.free_stops:
        figures += f", and about {found.free_stops:g} of the stops free"
    return [("", figures), ("", f"{rate}, and counts only what the rollout adds")]


def _restarts(forecast: Forecast) -> list[tuple[str, object]]:
    jobs = grouped((job, str(times)) for job, times in forecast.restarts.items() if times)
    most_first = sorted(jobs, key=int, reverse=True)
    return [
        ("" if index else "Restarts", f"{times} for {some(jobs[times], 3)}")
        for index, times in enumerate(most_first)
    ]


def _step_times(plan: Plan) -> list[tuple[str, object]]:
    def source(times: PodTimes) -> str:
        if times.source == "recorded":
            return f"from {count(times.recorded_pods, 'similar upgrade')} recorded here"
        return (
            f"from its profile, until {ENOUGH_RECORDED} similar upgrades are recorded here "
            f"({times.recorded_pods} so far)"
        )

    return [
        ("" if index else "Step times", f"{platform}: {source(times)}")
        for index, (platform, times) in enumerate(plan.step_times.items())
    ]


def _reserves(plan: Plan) -> list[tuple[object, ...]]:
    alike: dict[tuple[object, ...], list[str]] = {}
    for pool in plan.reserves:
        figures = (pool.platform, pool.spares, pool.reserve, pool.needed)
        alike.setdefault(figures, []).append(pool.fabric)
    return [(some(fabrics, 2), *figures) for figures, fabrics in alike.items()]


def _caveats(strategy: Strategy) -> str:
    forecast = strategy.forecast
    repairs, unfinished = forecast.draws_needing_repairs, forecast.draws_unfinished
    notes = {
        f"{count(strategy.pods_blocked, 'pod')} blocked": strategy.pods_blocked,
        f"repairs in {repairs} of {forecast.draws} draws": repairs,
        f"unfinished in {unfinished} of {forecast.draws} draws": unfinished,
    }
    return "".join(f" ({note})" for note, applies in notes.items() if applies)


def _comparison(strategies: list[Strategy]) -> RenderableType:
    rows = (
        (
            each.name + _caveats(each),
            f"{each.forecast.hours_p50:,.1f}",
            f"{each.forecast.hours_p90:,.1f}",
            f"{each.forecast.pod_p90_minutes:,.0f} min",
            f"{each.forecast.lost_gpu_hours:,.0f}",
            sum(each.forecast.restarts.values()),
        )
        for each in strategies
        if each.patience_hours is None or each is strategies[0]
    )
    return table(("Strategy", "Hours", "P90", "Pod P90", "GPU-hours", "Restarts"), rows)


def _patience(plan: Plan) -> RenderableType:
    own = plan.comparison[0].patience_hours
    rows = (
        (
            format_duration(patience * 3600) + " (this plan)" * (patience == own),
            f"{found.hours_p50:,.1f}",
            f"{found.lost_gpu_hours:,.0f}",
            f"{found.free_stops:g}",
            f"{found.minutes_training_stopped:,.0f} min",
        )
        for patience, found in plan.patience_trade.items()
    )
    headings = ("Hours", "GPU-hours", "Free stops", "Training stopped")
    return table(("Patience, with interruptions", *headings), rows)


def plan_facts(plan: Plan) -> list[tuple[str, object]]:
    """Return a plan's labelled rows, which the terminal and the HTML report both show."""
    forecast = plan.forecast
    p90 = f"{forecast.pod_p90_minutes:g} min, against a budget of {minutes(plan.budget_minutes)}"
    rows: list[tuple[str, object]] = [
        ("Plan", plan.id),
        ("Bundle", plan.bundle),
        ("Scope", f"{count(plan.pods, 'pod')}, {count(plan.gpus, 'GPU')}"),
    ]
    if plan.up_to_date:
        rows.append(("Up to date", f"{count(len(plan.up_to_date), 'pod')}, left alone"))
    if plan.blocked:
        blocked = f"{count(len(plan.blocked), 'pod')} will not be upgraded as things stand"
        rows.append(("Blocked", plain(blocked, "bold red")))
    if plan.downgrade:
        why = f"{plan.downgrade}. `start` needs --allow-downgrade."
        rows.append(("Downgrade", plain(why, "bold red")))
    rows += _paths(plan)
    if plan.jobs_ended:
        ended = f"{count(len(plan.jobs_ended), 'job')}, for good: {some(plan.jobs_ended, 8)}"
        rows.append(("Ends", plain(ended, "bold red")))
    rows += ethernet_facts(plan.ethernet) if plan.ethernet else []
    if not plan.pods and plan.ethernet and plan.ethernet.spines:
        cost = f"{forecast.lost_gpu_hours:,.0f} GPU-hours lost"
        rows += [("Duration", _duration(plan)), ("Cost", cost), *_rollback(plan)]
    if plan.pods:
        rows += [
            ("Staging", "while jobs run" if plan.staging else "off (stage_while_running)"),
            ("Moves", _moves(forecast) or _no_moves(plan)),
            ("Duration", _duration(plan)),
            ("Pod P90", plain(p90, "bold red" if plan.over_budget else "")),
            ("Cost", f"{forecast.lost_gpu_hours:,.0f} GPU-hours lost"),
        ]
        rows += _with_interruptions(forecast)
        rows += [*_restarts(forecast), *_step_times(plan), *_checks(plan)]
        rows += [*_canary(plan), *_rollback(plan)]
    return rows


def plan_view(plan: Plan) -> RenderableType:
    parts: list[RenderableType] = [facts(plan_facts(plan))]
    if plan.changes:
        parts += ["", changes_view(plan)]
    if plan.waves:
        waves = ((n, len(w.pods), some(w.pods, 6)) for n, w in enumerate(plan.waves, start=1))
        parts += ["", table(("Wave", "Pods", "Which"), waves)]
    if plan.ethernet and plan.ethernet.spines:
        parts += ["", table(("Wave", "Spines", "Which"), spine_waves(plan.ethernet))]
    if plan.reserves and (plan.pods or not plan.ethernet):
        headings = ("Fabric", "Platform", "Spares", "Kept in reserve", "Needed")
        parts += ["", table(headings, _reserves(plan))]
    if plan.comparison:
        parts += ["", _comparison(plan.comparison)]
    if plan.patience_trade:
        parts += ["", _patience(plan)]
    switches = [(s.switch, s.reason) for s in plan.ethernet.blocked] if plan.ethernet else []
    if plan.blocked or switches:
        blocked = grouped([*((pod.pod, pod.reason) for pod in plan.blocked), *switches])
        parts += ["", table(("Blocked", "Why"), ((some(p), why) for why, p in blocked.items()))]
    if plan.costly_jobs:
        parts += ["", facts(_costly_jobs(plan.costly_jobs))]
    for warning in plan.warnings:
        parts += ["", plain(warning, "yellow")]
    return Group(*parts)
