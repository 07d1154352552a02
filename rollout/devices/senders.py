"""The ways to hand an image to a device."""

import re
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from rollout.devices import nics, nvos
from rollout.devices.api import Resource, dig, text_at
from rollout.devices.errors import BadPackageError, DeviceError, NoAnswerError, RefusedError
from rollout.devices.reading import UPDATE_SERVICE, Component, versions_of
from rollout.devices.tasks import task_in
from rollout.devices.unit import Unit, taking_back
from rollout.files.fwpkg import is_package, read_package
from rollout.model.bundle import Image, is_one_of
from rollout.model.platform import Via
from rollout.model.progress import Route, TaskRef, Write

_APPLY_AT_ONCE = {"HttpPushUriOptions": {"HttpPushUriApplyTime": {"ApplyTime": "Immediate"}}}


def find_route(
    unit: Unit, image: Image, service: Resource, components: dict[str, Component]
) -> Route:
    """The first way that the profile allows and the device offers."""
    target = unit.target(image)
    offered = {
        Via.MULTIPART: text_at(service, "MultipartHttpPushUri"),
        Via.SIMPLE_UPDATE: text_at(service, "Actions", "#UpdateService.SimpleUpdate", "target"),
        Via.RAW_PUSH: target.push_uri or text_at(service, "HttpPushUri"),
    }
    via = next((via for via in target.via if offered.get(via, True)), None)
    if via is None:
        raise DeviceError(
            f"it offers no {' or '.join(target.via)} update, which its profile asks for"
        )
    if via is Via.SIMPLE_UPDATE and not unit.site.image_url:
        raise DeviceError("it fetches its images itself, so site.yaml needs `image_url`")
    targets = target.uris
    if image.is_partly_overridden:
        # The whole package would undo a fix.
        wrong = image.off_target(versions_of(components))
        targets = [f"{UPDATE_SERVICE}/FirmwareInventory/{name}" for name in wrong]
        if via not in (Via.MULTIPART, Via.SIMPLE_UPDATE):
            raise DeviceError(f"{image.file} would undo a later fix, and can't be sent in part")
    return Route(via=via, uri=offered.get(via) or "", targets=targets)


async def get_ready(unit: Unit, image: Image) -> None:
    """What comes before a write, changes no firmware, and can be done twice."""
    target, route = unit.target(image), unit.progress.routes[image.key]
    if route.via is Via.RAW_PUSH and target.activates_itself:
        await _apply_at_once(unit)
    elif not route.via.is_redfish:
        path = await unit.file(image)
        offset, size = 0, path.stat().st_size
        if target.unpack_as and is_package(path):
            only = read_package(path).components[0]
            offset, size = only.offset, only.size
        async with unit.link.doors.shell() as shell:
            await shell.copy(path, _remote_path(unit, image), offset, size)


async def tidy_up(unit: Unit, image: Image) -> None:
    if not unit.progress.routes[image.key].via.is_redfish:
        with suppress(NoAnswerError):
            async with unit.link.doors.shell() as shell:
                await shell.remove(_remote_path(unit, image))


async def send(unit: Unit, image: Image, stage_only: bool, lease_until: float) -> TaskRef | None:
    route, redfish = unit.progress.routes[image.key], unit.redfish
    if not route.via.is_redfish:
        filename = _remote_path(unit, image).rpartition("/")[2]
        return await nvos.install(unit.link.doors.nvos, unit.target(image), filename, lease_until)
    path = await unit.file(image)
    parameters: Resource = {"Targets": route.targets} | (
        {"ForceUpdate": True} if unit.force else {}
    )
    if route.via is Via.MULTIPART:
        if stage_only:
            parameters["Oem"] = {"Nvidia": {"UpdateOption": "StageOnly"}}
        reply = await redfish.upload(route.uri, parameters, path, image.file, lease_until)
    elif route.via is Via.SIMPLE_UPDATE:
        url = f"{(unit.site.image_url or '').rstrip('/')}/{image.sha256}"
        reply = await redfish.post(route.uri, parameters | {"ImageURI": url}, lease_until)
    else:
        reply = await redfish.push(route.uri, path, lease_until)
    task = task_in(reply)
    return task and TaskRef(uri=redfish.path_of(task.uri), started=task.started)


async def burn_cards(unit: Unit, image: Image, write: Write) -> None:
    """flint has no task to follow: it returns when the card is written."""
    path = _remote_path(unit, image)

    def note() -> Callable[[], None]:
        take_back = taking_back(write, unit.progress.writes, image.key)
        write.may_have_written = True
        unit.progress.writes[image.key] = write
        return take_back

    async with unit.link.doors.shell() as shell:
        cards, psid = await nics.cards(shell), await nics.image_psid(shell, path)
        wanted = image.off_target({name: card.running for name, card in cards.items()})
        for name, spellings in wanted.items():
            card = cards.get(name)
            if card is None or is_one_of(card.in_flash, spellings):
                continue
            if card.psid != psid:
                raise BadPackageError(
                    f"{image.file} is for the PSID {psid}, and {name} is {card.psid}"
                )
            async with unit.sending(f"burn {name}", note):
                await nics.burn(shell, card, path, unit.clock.real(unit.platform.deadlines.write))


def _remote_path(unit: Unit, image: Image) -> str:
    """The name goes into a URL and a command, so only safe characters of it are kept."""
    target = unit.target(image)
    name = re.sub(r"[^A-Za-z0-9._-]", "_", image.file).lstrip(".-")
    if target.unpack_as:
        name = name.rpartition(".")[0] + target.unpack_as
    if target.folder:
        return f"{target.folder.rstrip('/')}/{name}"
    return f"rollout-{image.sha256[:12]}-{name}"  # in our own home, where nobody can swap it


async def _apply_at_once(unit: Unit) -> None:
    """Shelves default to OnReset. Some want If-Match, and some refuse it."""
    service = await unit.redfish.get(UPDATE_SERVICE)
    if dig(service, "HttpPushUriOptions", "HttpPushUriApplyTime", "ApplyTime") == "Immediate":
        return
    for etag in (text_at(service, "@odata.etag") or "*", None):
        try:
            await unit.redfish.patch(UPDATE_SERVICE, _APPLY_AT_ONCE, etag)
            return
        except RefusedError as error:
            if "PatchValueAlreadyExists" in error.message_ids:
                return
            if error.status != HTTPStatus.PRECONDITION_FAILED or etag is None:
                raise
