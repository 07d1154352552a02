"""Shows what a recovery has found, in the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from rollout.model.documents.site import Recovery
from rollout.model.text import command, count, some
from rollout.report.text import facts, grouped


def recovery_view(found: Recovery) -> RenderableType:
    return facts(_rows(found))


def _rows(found: Recovery) -> Iterator[tuple[str, str]]:
    if found.out_of_date:
        yield "Database", f"out of date: {found.out_of_date}"
        yield (
            "",
            "Its rollouts are paused. A ban or a halt that is not listed here must be repeated.",
        )
    else:
        yield "Database", "it agrees with the scheduler and with Temporal"
    if found.halt:
        yield "Halt again", found.halt
    yield from (("Ban again", f"{name}: {why}") for name, why in found.bans.items())
    yield from (("Abort again", rollout) for rollout in found.aborts)
    yield from (("Exclude again", device) for device in found.exclusions)
    yield from (("Hand off again", pod) for pod in found.handoffs)
    yield from (("Pin again", selectors) for selectors in found.pins)
    yield from (("Freeze again", name) for name in found.freezes)
    goals = grouped((name, " + ".join(goal)) for name, goal in (found.pods | found.trays).items())
    yield from (("Finish", f"{some(names, 8)}, with {goal}") for goal, names in goals.items())
    if found.powered_off:
        yield "Power on", f"{', '.join(found.powered_off)}, unless it reports a leak"
    for name in found.replicas:
        doubt = ", assuming that we stopped it" if name in found.assumed else ""
        yield "Start again", name + doubt
    if found.reserved:
        yield "Free", f"{count(len(found.reserved), 'reserved node')}, once no replica needs them"
    yield from (("Left to you", note) for note in found.left)
    yield from (("Next", command("status", rollout, "--wait")) for rollout in found.rollouts)
