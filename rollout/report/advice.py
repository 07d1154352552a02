"""Suggests the commands that an operator may want to run next."""

from rollout.model.status import PodDetail
from rollout.model.text import command


def next_for_pod(detail: PodDetail) -> list[str]:
    name, pod = detail.pod, detail.status
    is_refused = detail.ban is not None and detail.rollout_has_ended
    if pod.state == "quarantined":
        verbs = ["retry"] * (not is_refused) + ["verify", "handoff"]
        return [command("pod", verb, name) for verb in verbs if detail.is_quarantined_now]
    if pod.state in ("blocked", "skipped"):
        can_skip = pod.state == "blocked" and not detail.rollout_has_ended
        verbs = ["retry"] * (not is_refused) + ["skip"] * can_skip
        return [command("pod", verb, name) for verb in verbs]
    broken = (device.name for device in detail.devices if device.error and not device.sequel)
    return (
        [command("repair", device) for device in broken] if pod.is_final and not detail.ban else []
    )
