"""Success: every expected version, read back from a device that is up and no less healthy."""

from rollout.devices import health
from rollout.devices.checks import stray_images
from rollout.devices.errors import DeviceError, NoAnswerError
from rollout.devices.hooks import sort_faults
from rollout.devices.power import is_booted
from rollout.devices.reading import Component, versions_of
from rollout.devices.unit import Unit
from rollout.model.platform import Kind
from rollout.model.text import some

AGENT_AWAY = "it is up, but the scheduler has not heard from its agent"


async def note_health(unit: Unit) -> None:
    """Before the first write, so that what we cause can be told from what was there."""
    progress = unit.progress
    if unit.device.kind is not Kind.POWER and progress.powered_on and not progress.suspect:

        async def look() -> list[str]:
            return await health.faults(unit, await unit.redfish.get(unit.tray.system))

        progress.faults_before = await unit.patiently(look)


async def verify(unit: Unit) -> None:
    """Components report in over the minutes after a boot, so a wrong answer is not yet final."""
    progress, clock = unit.progress, unit.clock
    typical = unit.platform.times.verify if progress.needs_power_cycle and progress.power else 0
    components = None
    trouble = ""
    began = progress.activated_at or clock.now()
    async for _ in clock.polls(began, typical, unit.platform.deadlines.verify):
        try:
            components = await unit.components()
            trouble = _wrong_firmware(unit, components) or await _unwell(unit)
        except NoAnswerError as error:
            trouble = f"it failed verification: {error}"
        if not trouble or unit.setting.only_inspects:
            break
    if components is not None:
        activated = [image for image in unit.images if image.key in progress.writes]
        unit.saw(await unit.confirm_identity(), components, by=activated)
    if trouble:
        raise DeviceError(trouble)


def _wrong_firmware(unit: Unit, components: dict[str, Component]) -> str:
    versions = versions_of(components)
    wrong = [
        f"{name} is {versions[name] or 'blank'}, not {spellings[0]}"
        if name in versions
        else f"no component matches {name}"
        for image in unit.images
        for name, spellings in image.off_target(versions).items()
    ]
    trouble = some(wrong, 3) or stray_images(unit.images, components)
    return trouble and f"it failed verification: {trouble}"


async def _unwell(unit: Unit) -> str:
    if unit.device.kind is Kind.POWER:
        return ""
    system = await unit.redfish.get(unit.tray.system)
    if not unit.setting.keeps_power and not is_booted(unit, system):
        return "it failed verification: it is not up"
    if not (unit.progress.drained or (unit.setting.only_inspects and unit.progress.suspect)):
        return ""  # it was on target already, and we have changed nothing
    unit.progress.earlier_faults = []
    if trouble := sort_faults(unit.progress, await health.faults(unit, system)):
        return trouble
    is_away = not unit.setting.keeps_power and await unit.setting.warden.agent_is_away(unit.device)
    return AGENT_AWAY if is_away else ""
