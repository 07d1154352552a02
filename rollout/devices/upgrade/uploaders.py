"""Send an image to a device through Redfish, NVOS or flint."""

import re
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from rollout.devices.drivers import nics, nvos
from rollout.devices.drivers.tasks import task_in
from rollout.devices.errors import BadPackageError, NoAnswerError, RefusedError
from rollout.devices.transport.http import Resource, dig, text_at
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade, make_undo
from rollout.files.fwpkg import is_package, read_package
from rollout.model.bundle import Image, is_one_of
from rollout.model.dialect import Via
from rollout.model.progress import TaskRef, Write

_APPLY_AT_ONCE = {"HttpPushUriOptions": {"HttpPushUriApplyTime": {"ApplyTime": "Immediate"}}}


async def find_targets(upgrade: DeviceUpgrade, image: Image) -> list[list[str]]:
    """Return Redfish's Targets for each upload of the image. Most devices need only one upload."""
    route = upgrade.progress.routes[image.key]
    targets = list(route.targets)
    components = await upgrade.components() if route.components else {}
    for name in route.components:
        if name not in components:
            raise NoAnswerError(f"it no longer lists {name}")
        targets += components[name].uris
    targets = list(dict.fromkeys(targets))
    most = upgrade.controller.dialect.most_targets or len(targets) or 1
    return [targets[first : first + most] for first in range(0, len(targets) or 1, most)]


async def get_ready(upgrade: DeviceUpgrade, image: Image) -> None:
    """Prepare for a write: set a shelf's apply time, or copy the file to the device's disk.

    This changes no firmware, and can safely be repeated.
    """
    target, route = upgrade.target(image), upgrade.progress.routes[image.key]
    if route.via is Via.RAW_PUSH and target.activates_itself:
        await _apply_at_once(upgrade)
    elif not route.via.is_redfish:
        path = await upgrade.file(image)
        offset, size = 0, path.stat().st_size
        if target.unpack_as and is_package(path):
            only = read_package(path).components[0]
            offset, size = only.offset, only.size
        async with upgrade.link.connections.shell() as shell:
            await shell.copy(path, _remote_path(upgrade, image), offset, size)


async def remove_copied_file(upgrade: DeviceUpgrade, image: Image) -> None:
    """Remove the image's file from the device's disk, if it was copied there."""
    if not upgrade.progress.routes[image.key].via.is_redfish:
        with suppress(NoAnswerError):
            async with upgrade.link.connections.shell() as shell:
                await shell.remove(_remote_path(upgrade, image))


async def send(
    upgrade: DeviceUpgrade, image: Image, targets: list[str], stage_only: bool, lease_until: float
) -> TaskRef | None:
    """Start the write by the image's route, and return its task if the reply names one."""
    route, redfish = upgrade.progress.routes[image.key], upgrade.redfish
    if not route.via.is_redfish:
        filename = _remote_path(upgrade, image).rpartition("/")[2]
        return await nvos.install(
            upgrade.link.connections.nvos, upgrade.target(image), filename, lease_until
        )
    path, deadline = await upgrade.file(image), upgrade.write_deadline
    parameters = _parameters(upgrade, image, targets, stage_only)
    if route.via is Via.MULTIPART:
        reply = await redfish.upload(route.uri, parameters, path, image.file, lease_until, deadline)
    elif route.via is Via.SIMPLE_UPDATE:
        url = f"{(upgrade.site.image_url or '').rstrip('/')}/{image.sha256}"
        reply = await redfish.post(route.uri, parameters | {"ImageURI": url}, lease_until)
    else:
        reply = await redfish.push(route.uri, path, lease_until, deadline)
    task = task_in(reply, upgrade.controller.found.collections.get("Tasks"))
    return task and TaskRef(uri=redfish.path_of(task.uri), started=task.started)


def sends_force(upgrade: DeviceUpgrade) -> bool:
    return (
        upgrade.force
        and upgrade.controller.dialect.force_update
        and not upgrade.progress.refuses_force
    )


def _parameters(
    upgrade: DeviceUpgrade, image: Image, targets: list[str], stage_only: bool
) -> Resource:
    upload = upgrade.controller.upload(image.target)
    parameters = dict(upload.parameters or {})
    if targets or upgrade.controller.dialect.send_empty_targets:
        parameters["Targets"] = targets
    if upload.apply_time:
        parameters["@Redfish.OperationApplyTime"] = upload.apply_time
    if sends_force(upgrade):
        parameters["ForceUpdate"] = True
    if stage_only:
        oem = parameters.get("Oem") or {}
        parameters["Oem"] = oem | {"Nvidia": oem.get("Nvidia", {}) | {"UpdateOption": "StageOnly"}}
    return parameters


async def burn_cards(upgrade: DeviceUpgrade, image: Image, write: Write) -> None:
    """Write the image to each network card that needs it.

    flint has no task to follow: it returns when the card is written.
    """
    path = _remote_path(upgrade, image)

    def record_attempt() -> Callable[[], None]:
        undo = make_undo(write, upgrade.progress.writes, image.key)
        write.may_have_written = True
        upgrade.progress.writes[image.key] = write
        return undo

    async with upgrade.link.connections.shell() as shell:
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
            async with upgrade.sending(f"burn {name}", record_attempt):
                await nics.burn(
                    shell, card, path, upgrade.clock.real_timeout(upgrade.platform.deadlines.write)
                )


def _remote_path(upgrade: DeviceUpgrade, image: Image) -> str:
    """Return where the image goes on the device's disk.

    The name goes into a URL and a command, so only its safe characters are kept.
    """
    target = upgrade.target(image)
    name = re.sub(r"[^A-Za-z0-9._-]", "_", image.file).lstrip(".-")
    if target.unpack_as:
        name = name.rpartition(".")[0] + target.unpack_as
    if target.folder:
        return f"{target.folder.rstrip('/')}/{name}"
    return f"rollout-{image.sha256[:12]}-{name}"  # in our own home, where nobody can swap it


async def _apply_at_once(upgrade: DeviceUpgrade) -> None:
    """Set a power shelf's apply time to Immediate, since shelves default to OnReset.

    Some shelves need If-Match and some refuse it, so both are tried.
    """
    uri = upgrade.controller.update_service.uri
    service = await upgrade.redfish.get(uri)
    if dig(service, "HttpPushUriOptions", "HttpPushUriApplyTime", "ApplyTime") == "Immediate":
        return
    for etag in (text_at(service, "@odata.etag") or "*", None):
        try:
            await upgrade.redfish.patch(uri, _APPLY_AT_ONCE, etag)
            return
        except RefusedError as error:
            if "PatchValueAlreadyExists" in error.message_ids:
                return
            if error.status != HTTPStatus.PRECONDITION_FAILED or etag is None:
                raise
