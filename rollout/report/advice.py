"""Suggests the commands that an operator may want to run next."""

import shlex

from rollout.model.states import PauseCause, RolloutState
from rollout.model.status import PodDetail, Status


def command(*words: str) -> str:
    """Return a `rollout` command line, quoted so that it is safe to paste."""
    return shlex.join(("rollout", *words))


def next_for_rollout(status: Status) -> list[str]:
    if status.state is RolloutState.PAUSED and (choices := _choices_when_paused(status)):
        return choices
    troubled = [name for name, pod in status.pods.items() if pod.state == "quarantined"] or [
        name for name, pod in status.pods.items() if pod.failed_devices or pod.state == "blocked"
    ]
    look = [command("status", status.id, "--pod", name) for name in troubled[:1]]
    if status.state.ended:
        return [*look, command("report", status.id, "--html", "report.html")]
    return look


def _choices_when_paused(status: Status) -> list[str]:
    if status.pause_cause is PauseCause.HALT:
        return [command("halt", "--lift")]
    if status.aborting:
        return []
    verb = "approve" if status.pause_cause is PauseCause.APPROVAL else "resume"
    why = ("--reason", "WHY") if status.pause_cause is PauseCause.BUDGET else ()
    can_undo = status.purpose.judges_its_bundle and not status.rollback
    undo = [command("rollback", status.id)] * can_undo
    return [command(verb, status.id, *why), *undo, command("abort", status.id)]


def next_for_pod(detail: PodDetail) -> list[str]:
    name, pod = detail.pod, detail.status
    if pod.state == "quarantined":
        verbs = ("retry", "verify", "handoff") if detail.is_quarantined_now else ()
        return [command("pod", verb, name) for verb in verbs]
    if pod.state in ("blocked", "skipped"):
        can_skip = pod.state == "blocked" and not detail.rollout_has_ended
        return [command("pod", "retry", name), *[command("pod", "skip", name)] * can_skip]
    broken = (device.name for device in detail.devices if device.error and not device.sequel)
    return [command("repair", device) for device in broken] if pod.is_final else []
