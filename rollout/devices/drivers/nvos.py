"""Read and upgrade a switch's CPLDs and operating system through the NVOS REST API."""

import re
from urllib.parse import quote as escape

from rollout.devices.drivers.components import Component
from rollout.devices.transport.http import JsonApi, Reply, Resource, dig, quote, text_at
from rollout.model.dialect import Via
from rollout.model.platform import Target
from rollout.model.progress import TaskRef

ROOT = "/nvue_v1"
JOBS = f"{ROOT}/action"
PLATFORM = f"{ROOT}/platform"
SYSTEM = f"{ROOT}/system"
POWER_CYCLE = {"@power-cycle": {"state": "start", "parameters": {"force": True}}}


async def components(api: JsonApi) -> dict[str, Component]:
    firmware = await api.get(f"{ROOT}/platform/firmware")
    found = {
        f"nvos:{name}": Component(text_at(part, "actual-firmware"))
        for name, part in firmware.items()
    }
    image = await api.get(f"{SYSTEM}/image")
    current, coming = build_of(image, "current"), build_of(image, "next")
    pending = "PendingActivation" if coming != current else None
    return found | {
        "nvos:image": Component(current, inactive_state=pending, inactive_version=coming)
    }


def build_of(image: Resource, which: str) -> str | None:
    """Return the build id of the `current` or `next` image.

    Depending on the NVOS release, that field holds a build, a partition's name or its number.
    """
    value = image.get(which)
    if isinstance(value, str):
        value = image.get(value) or image.get(f"partition{value}") or value
    return value if isinstance(value, str) else text_at(value, "build-id")


async def install(
    api: JsonApi, target: Target, filename: str, lease_until: float
) -> TaskRef | None:
    """Start installing a file that is already on the switch. This does not restart the switch."""
    if target.first_via is Via.NVOS_IMAGE:
        uri, parameters = f"{SYSTEM}/image", {"force": False, "reboot": "no"}
    else:
        uri, parameters = f"{ROOT}/platform/firmware/{escape(target.part or '')}", {"force": False}
    body = action("install", parameters)
    return job_in(await api.post(f"{uri}/files/{escape(filename)}", body, lease_until))


def action(name: str, parameters: Resource) -> Resource:
    """Return the body of a POST that starts an action."""
    return {f"@{name}": {"state": "start", "parameters": parameters}}


def job_text(job: object) -> str:
    """Return what a job says of itself."""
    said = (dig(job, key) for key in ("status", "detail", "issue"))
    return "; ".join(quote(str(words)) for words in said if words)


def job_in(reply: Reply) -> TaskRef | None:
    number = re.fullmatch(r'"?(\d{1,12})"?', reply.text.strip())
    return TaskRef(uri=f"{JOBS}/{number[1]}") if number else None


def as_task(uri: str, job: object) -> Resource:
    """Convert an NVOS job to the shape of a Redfish task."""
    state = {"action_success": "Completed", "action_error": "Exception"}
    said = job_text(job)
    failure = {"MessageId": "ResourceErrorsDetected", "MessageArgs": ["NVOS", said]}
    failed = text_at(job, "state") == "action_error"
    return {
        "@odata.id": uri,
        "TaskState": state.get(text_at(job, "state") or "", "Running"),
        "TaskStatus": "Critical" if failed else "OK",
        "Messages": [failure] if failed and said else [],
    }


async def tasks(api: JsonApi) -> list[Resource]:
    jobs = await api.find(JOBS, may_be_empty=True) or {}
    return [as_task(f"{JOBS}/{number}", job) for number, job in jobs.items()]


async def fabric_manager_faults(api: JsonApi) -> list[str]:
    """List the fabric manager's faults. Only a switch with the cluster enabled runs one."""
    if text_at(await api.find(f"{ROOT}/cluster"), "state") != "enabled":
        return []
    manager = await api.find(f"{ROOT}/cluster/apps/nmx-controller")
    status = text_at(manager, "status") or "missing"
    return [] if status == "ok" else [f"its fabric manager is {quote(status)}"]
