"""Shows holds and schedules in the terminal."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from rich.console import Group, RenderableType

from rollout.model.text import count, some
from rollout.report.text import facts, table

Record = Mapping[str, Any]


def holds_view(holds: Sequence[Record]) -> RenderableType:
    alike: dict[tuple[str, str, str], list[Record]] = {}
    for hold in holds:
        why, note = hold["reason"], hold["handed_off"]
        if note and note not in why:  # a quarantined pod's reason may include it already
            why = f"{why}; {note}"
        if hold["in_scheduler"] is False:
            why = f"{why}; the scheduler doesn't show this hold"
        alike.setdefault((hold["pod"], hold["rollout"] or "(a scan)", why), []).append(hold)
    rows = (
        (
            pod,
            some([h["node"] for h in each]) if len(each) < 3 else count(len(each), "node"),
            rollout,
            min(hold["since"] or "unknown" for hold in each)[:16],
            why,
        )
        for (pod, rollout, why), each in alike.items()
    )
    return table(("Pod", "Nodes", "Rollout", "Since (UTC)", "Why"), rows)


def schedules_view(schedules: Sequence[Record]) -> RenderableType:
    parts: list[RenderableType] = []
    for each in schedules:
        upcoming = ", ".join(time[:16] for time in each["next_runs"])
        last = each["last_run_at"] and f"{each['last_run_at'][:16]}: {each['last_outcome']}"
        rows = [
            ("Schedule", each["name"]),
            ("When", f"{each['cron']} in {each['timezone']}, up to {each['window']} late"),
            ("Next (UTC)", each.get("trouble") or ("paused" if each["paused"] else upcoming)),
            *([("Next (local)", _local_times(each))] if upcoming and not each["paused"] else []),
            *_work(each),
            ("Last run", last or "none yet"),
        ]
        if each["last_rollout"]:
            rows.append(("Rollout", each["last_rollout"]))
        parts += [facts(rows), ""]
    return Group(*parts[:-1])


def _work(schedule: Record) -> list[tuple[str, str]]:
    if schedule["converge"]:
        return [("Converges", " ".join(schedule["selectors"]) or "every pod")]
    pods = ("Canary pods", some(schedule["canary_pods"], 6) or "chosen at its first run")
    return [pods, *[("If it passes", "the bundle becomes the target")] * schedule["move_target"]]


def _local_times(schedule: Record) -> str:
    zone = ZoneInfo(schedule["timezone"])
    times = (datetime.fromisoformat(time).astimezone(zone) for time in schedule["next_runs"])
    return ", ".join(f"{time:%a %d %b %H:%M}" for time in times)
