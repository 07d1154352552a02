"""Takes the spine switches out one plane at a time, in the waves that follow the pods'.

Whether the other planes are healthy is not decided here, because that needs a fresh reading of
them. A plane's own workflow reads them, and hands its switches back with a refusal if they aren't.
"""

from rollout.model.states import PauseCause
from rollout.model.text import count
from rollout.planning.actions import PreparePlane, RecordSlowdown, TakePlaneOut
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.soak import clear_gate
from rollout.planning.state import PlaneView

# Seconds. A link that flaps is waited out, and one that stays down needs a person.
_ASK_AGAIN_AFTER, _REFUSED_FOR_GOOD = 30.0, 120.0


def work_on_spines(context: DecisionContext) -> None:
    """Stage the spines that are due, and take out at most one plane of each fabric."""
    state = context.state
    _record_slowdown(context)
    busy = {plane.fabric for plane in state.planes if plane.out}
    for plane in state.planes:
        if plane.preparing or plane.out or not (plane.pending or plane.ready):
            continue
        if reason := _obstacle(context, plane):
            context.decision.planes_waiting[plane.key] = reason
        elif plane.pending:
            context.do(PreparePlane(plane.key))
        elif reason := _too_soon(context, plane, busy):
            context.decision.planes_waiting[plane.key] = reason
        else:
            busy.add(plane.fabric)
            context.do(TakePlaneOut(plane.key))


def _obstacle(context: DecisionContext, plane: PlaneView) -> str | None:
    state = context.state
    if _is_refused(plane):
        return plane.refusal
    if state.site_fault and not (context.paused or state.aborting):
        return "waits for a fault at the site to clear"
    if not context.admitting:
        return "the rollout is " + ("aborted" if state.aborting else "paused")
    return f"waits for wave {plane.wave}" if plane.wave > state.wave else plane.waits_for


def _too_soon(context: DecisionContext, plane: PlaneView, busy: set[str]) -> str | None:
    if plane.fabric in busy:
        return "waits for another plane of its fabric"
    if plane.refusal and context.now < plane.refused_at + _ASK_AGAIN_AFTER:
        context.wake_at(plane.refused_at + _ASK_AGAIN_AFTER)
        return plane.refusal
    if context.going_out:  # a leaf's restart would look like a spine's lost links
        return "waits for pods that are out"
    if not context.pacing.ever_fits(plane.takes):
        context.pause(
            PauseCause.STUCK, f"plane {plane.plane}: {context.pacing.window(plane.takes)}"
        )
    return context.pacing.window(plane.takes)


def _is_refused(plane: PlaneView) -> bool:
    return bool(plane.refusal) and plane.refused_at - plane.refused_since >= _REFUSED_FOR_GOOD


def _record_slowdown(context: DecisionContext) -> None:
    """Record how many GPUs' worth of training the drained planes cost, if that has changed.

    A job runs at the pace of its slowest part, so one switch costs it as much as a whole plane.
    """
    state, ethernet = context.state, context.policy.ethernet
    shares = {p.fabric: ethernet.share_lost(p.planes) for p in state.planes if p.out or p.drained}
    gpus: dict[str, int] = {}
    lost: dict[str, float] = {}
    for placed in context.index.placed.values() if shares else ():
        job = placed.job.name
        gpus[job] = gpus.get(job, 0) + placed.gpus(context.platform(placed.pods[0]))
        lost[job] = max(lost.get(job, 0.0), *(shares.get(pod.pool[0], 0.0) for pod in placed.pods))
    if (slowed := round(sum(gpus[job] * lost[job] for job in gpus))) != state.slowed_gpus:
        context.do(RecordSlowdown(slowed))


def clear_spine_gate(context: DecisionContext) -> tuple[str, bool] | None:
    """Return the evidence, and whether the wave has results, if a wave of spines may pass."""
    state = context.state
    due = [plane for plane in state.planes if plane.wave <= state.wave]
    if left := [plane for plane in due if plane.pending or plane.ready]:
        if all(map(_is_refused, left)):
            plane = left[0]
            context.pause(
                PauseCause.STUCK,
                f"plane {plane.plane} of {plane.fabric} can't be drained, since {plane.refusal}. "
                "Repair that and resume. To go on without this fabric, pin it first",
            )
        return None
    upgraded = sum(plane.upgraded for plane in due if plane.wave == state.wave)
    summary = f"{count(upgraded, 'spine')} upgraded and back in service"
    summary = summary if upgraded else "its spines were blocked, or had the image already"
    evidence = clear_gate(context, bool(upgraded), summary)
    return (evidence, bool(upgraded)) if evidence else None
