"""Shows one pod's history and devices in the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from rollout.model.events import Event
from rollout.model.status import DeviceStatus, PodDetail
from rollout.model.text import some
from rollout.report.advice import next_for_pod
from rollout.report.events import clock
from rollout.report.status import POD_STYLES
from rollout.report.text import facts, grouped, minutes, plain, table

_LAST_LINES = 5  # of a failed command's output, whose error is usually at the end
_WORDS = {
    "pod_out": "out of service",
    "pod_back": "back in service",
    "pod_closed": "closed to new work",
    "pod_patching": "being upgraded in service",
}


def pod_view(detail: PodDetail, is_latest: bool) -> RenderableType:
    parts: list[RenderableType] = [facts(_summary(detail))]
    if detail.events:
        parts += ["", table(("At", "What", ""), map(_event_row, detail.events))]
    healthy = grouped((device.name, device.step) for device in detail.devices if not device.error)
    if healthy:
        parts += ["", table(("Devices", "Reached"), ((some(n), s) for s, n in healthy.items()))]
    for device in detail.devices:
        if device.error or device.earlier_faults or device.powered_off:
            parts += ["", facts(_device(device))]
    for failed in detail.failed_commands:
        said = str(failed["output"]).splitlines()[-_LAST_LINES:]
        what = f"{failed['name']}, for {failed['device'] or detail.pod}: {failed['failure']}"
        parts += ["", facts([("Command", what), *(("", line) for line in said)])]
    choices = next_for_pod(detail) if is_latest else []
    if choices:
        joiner = "" if detail.status.state in ("degraded", "rolled_back") else "or "
        parts += ["", facts(("", joiner + c) if n else ("Next", c) for n, c in enumerate(choices))]
    return Group(*parts)


def _summary(detail: PodDetail) -> Iterator[tuple[str, object]]:
    pod = detail.status
    yield "Pod", f"{detail.pod}, a {detail.platform} in {detail.fabric}"
    yield "Rollout", f"{detail.id}, wave {pod.wave}"
    yield (
        "State",
        plain(pod.state + (f": {pod.phase}" if pod.phase else ""), POD_STYLES[pod.state][1]),
    )
    if pod.reason:
        yield "Reason", pod.reason
    if pod.minutes is not None:
        text = f"{pod.minutes:g} min, against a budget of {minutes(detail.budget_minutes)}"
        yield "Time", plain(text, "bold red" if pod.minutes > detail.budget_minutes else "")
    for fault in pod.earlier_faults.get(detail.pod, ()):
        yield "Old fault", fault


def _event_row(event: Event) -> tuple[str, str, str]:
    at, name = clock(event["t"]).strip(), event["event"]
    if name == "phase":
        return at, event["phase"].replace("_", " "), f"{event['minutes']:g} min: {event['summary']}"
    if name in ("replica_stop", "replica_start"):
        does = "replica stopped" if name == "replica_stop" else "replica started"
        return at, does, f"{event['job']}/{event['replica']}"
    if name == "pod_idle":
        return at, "idle", f"{event['gpus']} GPUs"
    what = _WORDS.get(name) or name.removeprefix("pod_").removeprefix("device_").replace("_", " ")
    why = None if name == "device_left_behind" else event.get("reason")
    return at, what, ": ".join(filter(None, (event.get("device"), event.get("by"), why)))


def _device(device: DeviceStatus) -> Iterator[tuple[str, object]]:
    yield "Device", f"{device.name}, serial {device.serial or 'unknown'}, at {device.bmc}"
    if device.error:
        yield "Error", plain(device.error, "red")
        yield "Cause", device.cause or "not recorded"
        sent = (f"{each['event']} at {clock(each['t']).strip()}" for each in device.actions)
        yield "Sent", "; ".join(sent) or "nothing"
    if device.powered_off:
        yield "Power", plain("we have powered it off, and not seen it on since", "bold red")
    if device.sequel:
        yield "Since", device.sequel
    for fault in device.earlier_faults:
        yield "Old fault", fault
