"""Serve an emulated switch's NVOS REST API."""

from pathlib import Path

from aiohttp import web

from rollout.emulator import packages, sessions, updates
from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Task, Tray
from rollout.emulator.refusal import RefusalError, hang_up, parse
from rollout.emulator.resources import Body

ROOT = "/nvue_v1"
# Where each kind of file must be, what it must be called, and the part that it is for.
INSTALLS = {
    "/platform/firmware/CPLD1": ("host/fw-images/cpld", ".vme", "SWCPLD"),
    "/system/image": ("host/nos-images", ".bin", "NVOS"),
}


async def handle(request: web.BaseRequest, tray: Tray, path: str, disk: Path) -> web.Response:
    tray.world.record.counts["requests"] += 1
    if not (tray.booted and tray.answers):
        return hang_up(request)
    try:
        sessions.log_in(request, tray)
        if request.method == "GET":
            return web.json_response(_read(tray, path))
        body = parse(await request.read())
        if path == "/system" and "@power-cycle" in body:
            tray.cycle()
            return web.Response(text="0")
        return web.Response(text=_install(tray, path, body, disk).id)
    except RefusalError as refusal:
        return refusal.response


def _read(tray: Tray, path: str) -> Body:
    jobs = {name: _job(task) for name, task in tray.tasks.items() if task.controller == "nvos"}
    image = tray.parts["image"]
    coming = image.inactive.state == "PendingActivation"
    manages = tray is tray.pod.switches[0]
    failing = tray.upgraded and tray.has(Fault.FABRIC_MANAGER_FAILS)
    resources: dict[str, Body] = {
        "/platform": {"serial-number": tray.serial},
        "/platform/firmware": {
            name: {"actual-firmware": part.active.version}
            for name, part in tray.parts.items()
            if part.family.name == "SWCPLD"
        },
        "/system/image": {
            "current": "1",
            "next": "2" if coming else "1",
            "partition1": {"build-id": image.active.version},
            "partition2": {"build-id": image.inactive.version},
        },
        "/cluster": {"state": "enabled" if manages else "disabled"},
        "/cluster/apps/nmx-controller": {"status": "ok" if manages and not failing else "not ok"},
        "/action": jobs,
        **{f"/action/{name}": job for name, job in jobs.items()},
    }
    if path not in resources:
        raise RefusalError(404, "NotFound")
    return resources[path]


def _job(task: Task) -> Body:
    reasons = [arguments[-1] for name, _, arguments in task.messages if name.endswith("Detected")]
    state = "action_success" if task.state == "Completed" and not reasons else "action_error"
    return {
        "state": "running" if task.state == "Running" else state,
        "status": " ".join(reasons) or ("timed out" if task.state == "Cancelled" else ""),
        "percentage": "",
    }


def _install(tray: Tray, path: str, body: Body, disk: Path) -> Task:
    resource, _, name = path.partition("/files/")
    if resource not in INSTALLS or "@install" not in body or "/" in name:
        raise RefusalError(404, "NotFound")
    if tray.is_writing("nvos"):
        raise RefusalError(409, "Conflict")
    folder, suffix, family = INSTALLS[resource]
    file = disk / folder / name
    entry = packages.read_image(file) if file.suffix == suffix else None
    fits = entry and entry.part == family and not tray.has(Fault.NVOS_INSTALL_FAILS)
    if not fits or entry is None:
        task = tray.new_task("nvos")
        task.state = "Exception"
        task.messages.append(("Detected", "Critical", [f"Failed to install {name}"]))
        return task
    if family == "NVOS" and body["@install"].get("parameters", {}).get("reboot") != "no":
        tray.world.timeline.after(tray.write_time("nvos") * 2, tray.cycle)
    return updates.begin(tray, updates.unsigned(tray, entry, "nvos"))
