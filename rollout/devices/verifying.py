"""Success: every expected version, read back from a device that is up."""

from rollout.devices.checks import confirm_identity, stray_images
from rollout.devices.errors import DeviceError, NoAnswerError
from rollout.devices.power import is_booted
from rollout.devices.reading import versions_of
from rollout.devices.unit import Unit
from rollout.model.text import some


async def verify(unit: Unit) -> None:
    """Components report in over the minutes after a boot, so a wrong answer is not yet final."""
    progress, clock = unit.progress, unit.clock
    typical = unit.platform.times.verify if progress.power else 0
    versions = None
    trouble = ""
    async for _ in clock.polls(
        progress.activated_at or clock.now(), typical, unit.platform.deadlines.verify
    ):
        try:
            components = await unit.reader.components()
            versions = versions_of(components)
            trouble = _mismatches(unit, versions) or stray_images(unit.images, components)
            if not trouble and not is_booted(unit, await unit.redfish.get(unit.dialect.system)):
                trouble = "it is not up"
        except NoAnswerError as error:
            trouble = str(error)
        if not trouble:
            break
    if versions is not None:
        activated = [image for image in unit.images if image.key in progress.writes]
        unit.warden.saw(unit.device, await confirm_identity(unit), versions, by=activated)
    if trouble:
        raise DeviceError(f"it failed verification: {trouble}")


def _mismatches(unit: Unit, versions: dict[str, str | None]) -> str:
    wrong = [
        f"{name} is {versions[name] or 'blank'}, not {spellings[0]}"
        if name in versions
        else f"no component matches {name}"
        for image in unit.images
        for name, spellings in image.off_target(versions).items()
    ]
    return some(wrong, 3)
