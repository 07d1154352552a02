"""Serve Redfish from a capture, with an emulated tray's state laid over it.

It takes only the uploads, actions and reset types that the capture lists. No capture shows a write,
so writes, tasks and restarts go as they do on any emulated tray.
"""

import json
import uuid

from aiohttp import web

from rollout.emulator import bmc, resources, updates, uploads
from rollout.emulator.capture import Action, Capture, dig, path_in, paths_in
from rollout.emulator.faults import Fault
from rollout.emulator.firmware import FIXED_FAMILY, Family
from rollout.emulator.hardware import Part, Tray
from rollout.emulator.packages import Package
from rollout.emulator.record import Violation
from rollout.emulator.refusal import RefusalError, parse
from rollout.emulator.resources import Body
from rollout.model.platform import Kind

_AC_CYCLES = {"AuxPowerCycle", "ACPowerCycle", "AuxCycle", "ACCycle", "FullPowerCycle"}
# OEM fields of a system that show a boot, with what they say when it is off and when it is booting.
_BOOT_FIELDS = {
    ("Hpe", "PostState"): ("PowerOff", "InPost"),
    ("Lenovo", "SystemStatus"): ("SystemPowerOff_StateUnknown", "SystemRunningInUEFI"),
}
_SERIALS_KEPT = ("", "NA", "N/A")


class Replay:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._is_nvidias = dig(capture.service, "Oem", "Nvidia") is not None
        self.makes_background_copies = any(map(_copies_by_itself, capture.bodies.values()))
        self._has_ac_cycle = any(map(self._is_ac_cycle, capture.actions.values()))

    def families(self, usual: list[Family]) -> list[Family]:
        return self._capture.families + [f for f in usual if f.controller in ("host", "nvos")]

    async def answer(self, request: web.BaseRequest, tray: Tray, path: str) -> web.Response:
        capture, renamed = self._capture, self._renamed(tray)
        if request.method == "GET":
            return self._get(tray, path, "$expand" in request.query, renamed)
        if request.method == "PATCH" and path == capture.service_path and tray.kind is Kind.POWER:
            await bmc.set_apply_time(request, tray)
        elif request.method != "POST":
            raise RefusalError(405, "Base.1.18.OperationNotAllowed")
        elif received := await self._receive(request, tray, path):
            upload = self._parse_upload(tray, *received, renamed)
            return uploads.begin(request, tray, upload, capture.tasks)
        elif path in capture.actions:
            self._act(tray, capture.actions[path], parse(await request.read()).get("ResetType"))
        else:
            raise RefusalError(404, "Base.1.18.ResourceNotFound")
        return web.Response(status=204)

    def _renamed(self, tray: Tray) -> dict[str, str]:
        """Map old ids to new ones where an id contains its version, as Dell's do."""
        renamed = {}
        for path, name in self._capture.parts.items():
            part, own_id = tray.parts[name], path.rpartition("/")[2]
            old = part.family.versions[0]
            if part.active.version != old and f"-{old}_" in own_id:
                renamed[own_id] = own_id.replace(old, part.active.version)
        return renamed

    def _get(self, tray: Tray, path: str, expand: bool, renamed: dict[str, str]) -> web.Response:
        if expand and not self._capture.expands:
            raise RefusalError(501, "Base.1.18.QueryParameterUnsupported")
        body = self._body(tray, _as_captured(path, renamed))
        if body is None:
            raise RefusalError(404, "Base.1.18.ResourceNotFound")
        inventory = self._capture.inventory
        if path.startswith(inventory) and (expand or path != inventory):
            tray.record_versions_read()
        if expand and isinstance(body.get("Members"), list):
            members = [self._body(tray, path_in(link)) or link for link in body["Members"]]
            body = body | {"Members": members}
        text = json.dumps(body)
        for old, new in renamed.items():
            text = text.replace(old, new)
        return web.Response(text=text, content_type="application/json")

    def _is_away(self, tray: Tray, path: str) -> bool:
        """Return whether a resource is missing for now, since its HMC or GPU is still starting."""
        capture = self._capture
        if path in capture.parts:
            part = tray.parts[capture.parts[path]]
            is_gpu = "GPU" in part.family.name and bool(part.family.target)
            return (part.controller == "hmc" and not tray.hmc_up) or (
                is_gpu and not tray.gpus_report
            )
        return path == capture.hmc and not tray.hmc_up

    def _body(self, tray: Tray, path: str) -> Body | None:
        capture = self._capture
        parent, _, name = path.rpartition("/")
        if parent == capture.tasks and name in tray.tasks:
            own = {"@odata.id": path, "Id": name}
            return own | resources.task_body(tray, tray.tasks[name], capture.tasks)
        body = capture.bodies.get(path)
        if body is None or self._is_away(tray, path):
            return None
        if isinstance(body.get("Members"), list):
            links = [link for link in body["Members"] if not self._is_away(tray, path_in(link))]
            if path == capture.tasks:
                ours = [
                    f"{path}/{n}" for n, t in tray.tasks.items() if t.controller in ("bmc", "hmc")
                ]
                links = [link for link in links if path_in(link) not in ours]
                links += [{"@odata.id": each} for each in ours]
            return body | {"Members": links, "Members@odata.count": len(links)}
        if path in capture.parts:
            return _with_firmware(body, tray.parts[capture.parts[path]])
        body = body | self._identity(tray, path, body)
        if path == capture.host:
            return _with_power(body, tray)
        if path in (capture.bmc, capture.hmc):
            return _with_uptime(body, tray, "bmc" if path == capture.bmc else "hmc")
        if "DetectorState" in body and Fault.LEAK in tray.faults:
            return body | {"DetectorState": "Critical"}
        if _copies_by_itself(body) and (status := resources.background_copy(tray)) != "Completed":
            return _with_oem(body, "Nvidia", BackgroundCopyStatus=status)
        if path == capture.service_path and tray.applies_at_once:
            return body | {
                "HttpPushUriOptions": {"HttpPushUriApplyTime": {"ApplyTime": "Immediate"}}
            }
        return body

    def _identity(self, tray: Tray, path: str, body: Body) -> Body:
        """Return serial numbers and UUIDs that differ for each device made from the capture."""
        own: Body = {}
        serial, hosts = body.get("SerialNumber"), self._capture.bodies.get(self._capture.host, {})
        if isinstance(serial, str) and serial.strip() not in _SERIALS_KEPT:
            is_hosts = serial == hosts.get("SerialNumber")
            own["SerialNumber"] = tray.serial if is_hosts else f"{serial.strip()}-{tray.serial}"
        if path == self._capture.host:
            own["UUID"] = tray.uuid
        elif isinstance(body.get("UUID"), str):
            own["UUID"] = str(uuid.uuid5(uuid.UUID(tray.uuid), ascii(path)))
        return own

    async def _receive(
        self, request: web.BaseRequest, tray: Tray, path: str
    ) -> tuple[Body, Package | None] | None:
        """Read an upload's parameters and package, or return None if the path takes no uploads."""
        service = self._capture.service
        limit = service.get("MaxImageSizeBytes")
        largest = limit if isinstance(limit, int) and limit else resources.LARGEST_IMAGE
        simple_update = dig(service, "Actions", "#UpdateService.SimpleUpdate", "target")
        is_form = request.content_type.startswith("multipart/")
        if path == str(service.get("MultipartHttpPushUri")).rstrip("/") and is_form:
            return await uploads.read_form(request, tray, largest)
        if path == str(simple_update).rstrip("/"):
            return await uploads.fetch(request, tray)
        pushes = [service.get("HttpPushUri"), service.get("MultipartHttpPushUri")]
        pushes += [self._capture.service_path] * (tray.kind is Kind.POWER)
        if path in (str(each).rstrip("/") for each in pushes):
            return {}, await uploads.read_raw(request, tray, largest)
        return None

    def _parse_upload(
        self, tray: Tray, parameters: Body, package: Package | None, renamed: dict[str, str]
    ) -> updates.Upload:
        """Check an upload's parameters against the capture, and work out what it asks for."""
        capture, service = self._capture, self._capture.service
        support = service.get("MultipartHttpPushUri@Redfish.OperationApplyTimeSupport")
        times, when = dig(support, "SupportedValues"), parameters.get("@Redfish.OperationApplyTime")
        options = dig(
            service, "Oem", "Nvidia", "MultipartHttpPushUriOptions", "UpdateOptionSupport"
        )
        option = dig(parameters, "Oem", "Nvidia", "UpdateOption")
        if (when and times and when not in times) or (option and option not in (options or ())):
            raise RefusalError(400, "Base.1.18.PropertyValueNotInList")
        named = parameters.get("Targets", [])
        if not isinstance(named, list):
            raise RefusalError(400, "Base.1.18.PropertyValueTypeError")
        targets = [_as_captured(str(target).rstrip("/"), renamed) for target in named]
        known = {*capture.bodies, path_in(capture.bodies.get(capture.host), "Bios")}
        if not self._is_nvidias:
            known.add(f"{capture.inventory}/HGX_0")  # a DGX takes it, and doesn't list it
        if not known.issuperset(targets):
            raise RefusalError(400, "Base.1.18.InvalidObject")
        only = frozenset(capture.parts[each] for each in targets if each in capture.parts)
        controller = updates.owner_of(tray, package)
        if self._is_nvidias and "Targets" in parameters and not only:
            hmc = capture.bodies.get(capture.hmc)
            baseboard = [path_in(hmc, "Links", "ManagerInChassis")]
            baseboard += paths_in(hmc, "Links", "ManagerForChassis")
            controller = "hmc" if targets and targets[0] in baseboard else "bmc"
        is_forced = parameters.get("ForceUpdate") is True
        stage_only = option == "StageOnly"
        return updates.Upload(
            package, controller, only, stage_only, is_forced, not self._is_nvidias
        )

    def _is_ac_cycle(self, action: Action) -> bool:
        types = set(action.reset_types or ())
        if action.name == "Chassis.Reset":  # on the others it cycles only the host
            is_bmcweb = dig(self._capture.bodies.get(self._capture.bmc), "Model") == "OpenBmc"
            return is_bmcweb and not self._is_nvidias
        return bool(types & _AC_CYCLES) or action.name.endswith(("AuxPowerReset", "ExtendedReset"))

    def _act(self, tray: Tray, action: Action, reset_type: object) -> None:
        if not isinstance(reset_type, str) or reset_type not in (
            action.reset_types or [reset_type]
        ):
            raise RefusalError(400, "Base.1.18.ActionParameterValueNotInList")
        is_host = action.name == "ComputerSystem.Reset"
        if tray.kind is Kind.POWER and action.owner in self._capture.chassis:
            tray.violate(Violation.SHELF_POWER_CONTROL_USED)
        elif action.name == "Manager.Reset":
            # On a server with no AC cycle, this is what activates firmware.
            is_cycle = tray.power == "Off" and not self._has_ac_cycle
            controller = "hmc" if action.owner == self._capture.hmc else "bmc"
            tray.cycle() if is_cycle and controller == "bmc" else tray.reset_controller(controller)
        elif tray.kind is Kind.SWITCH and reset_type in ("PowerCycle", "On"):
            tray.cycle()
        elif reset_type in _AC_CYCLES or (not is_host and self._is_ac_cycle(action)):
            bmc.aux_cycle(tray) if self._is_nvidias else tray.cycle()
        elif is_host or action.name == "Chassis.Reset":
            tray.reset_host(reset_type)
        else:
            raise RefusalError(400, "Base.1.18.ActionNotSupported")


def _as_captured(path: str, renamed: dict[str, str]) -> str:
    """Convert a path back to its form in the capture. An outdated id gives an empty string."""
    parent, _, name = path.rpartition("/")
    was = {new: old for old, new in renamed.items()}
    return "" if name in renamed else f"{parent}/{was.get(name, name)}"


def _copies_by_itself(body: Body) -> bool:
    oem = dig(body, "Oem", "Nvidia")
    return bool(dig(oem, "BackgroundCopyStatus") and dig(oem, "AutomaticBackgroundCopyEnabled"))


def _with_oem(body: Body, maker: str, **values: object) -> Body:
    """Return the body with these OEM fields changed, where the capture has them."""
    own = dig(body, "Oem", maker)
    if not isinstance(own, dict):
        return body
    changed = own | {key: value for key, value in values.items() if key in own}
    return body | {"Oem": body["Oem"] | {maker: changed}}


def _with_firmware(body: Body, part: Part) -> Body:
    if not part.family.target:
        return body
    slots = {"ActiveFirmwareSlot": part.active, "InactiveFirmwareSlot": part.inactive}
    shown = {name: resources.slot_body(slot) for name, slot in slots.items()}
    return _with_oem(body, "Nvidia", **shown) | {"Version": part.active.version}


def _with_power(body: Body, tray: Tray) -> Body:
    body = body | {"PowerState": tray.power}
    last = dig(body, "BootProgress", "LastState")
    if isinstance(last, str) and last != "None":
        body["BootProgress"] = {"LastState": resources.boot_progress(tray, last)}
    for (maker, field), (off, booting) in () if tray.booted else _BOOT_FIELDS.items():
        body = _with_oem(body, maker, **{field: off if tray.power == "Off" else booting})
    return body | {"Status": {"Health": "Critical"}} if resources.is_unhealthy(tray) else body


def _with_uptime(body: Body, tray: Tray, controller: str) -> Body:
    restarted_at = tray.restarted_at[controller]
    uptime = round(tray.world.timeline.now - restarted_at, 2)
    body = _with_oem(body, "Nvidia", UptimeSeconds=uptime)
    # A real HMC's LastResetTime never changes.
    if "LastResetTime" in body and controller == "bmc" and restarted_at > 0:
        body = body | {"LastResetTime": resources.device_time(restarted_at)}
    part = tray.parts.get(f"{FIXED_FAMILY if controller == 'bmc' else 'HGX_FW_BMC'}_0")
    if part and part.active.version != part.family.versions[0]:
        body = body | {"FirmwareVersion": part.active.version}
    return body
