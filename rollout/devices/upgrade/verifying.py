"""Verify that a device is up, reports every expected version, and has no new faults."""

from rollout.devices.drivers.components import Components, versions_of
from rollout.devices.errors import DeviceError, NoAnswerError, UnsupportedDeviceError
from rollout.devices.upgrade import health
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.devices.upgrade.hooks import describe_new_faults
from rollout.devices.upgrade.inactive_slots import stray_images
from rollout.devices.upgrade.power import is_up
from rollout.model.bundle import Image
from rollout.model.errors import suggest
from rollout.model.platform import Kind
from rollout.model.text import some

AGENT_DOWN = "it is up, but the scheduler has not heard from its agent"


async def record_health(upgrade: DeviceUpgrade) -> None:
    """Record the faults from before the first write, so that the upgrade is not blamed for them."""
    progress = upgrade.progress
    if upgrade.device.kind is not Kind.POWER and progress.powered_on and not progress.suspect:

        async def poll() -> list[str]:
            return await health.faults(upgrade, await upgrade.system())

        progress.faults_before = await upgrade.with_retries(poll)


async def verify(upgrade: DeviceUpgrade, only: list[Image] | None = None) -> None:
    """Read back every version and check the device's health. Raise if either is wrong.

    Between two rounds, `only` limits this to those images' versions. Components report in over the
    minutes after a boot, so a wrong answer is final only at the deadline.
    """
    progress, clock, images = upgrade.progress, upgrade.clock, only or upgrade.images
    typical = upgrade.platform.times.verify if progress.needs_power_cycle and progress.power else 0
    components = None
    problem = ""
    began = progress.activated_at or clock.now()
    async for _ in clock.polls(began, typical, upgrade.platform.deadlines.verify):
        try:
            components = await upgrade.components()
            problem = _wrong_firmware(images, components)
            problem = problem or ("" if only else await _health_problem(upgrade))
        except NoAnswerError as error:
            problem = f"it failed verification: {error}"
        if not problem or upgrade.context.only_inspects:
            break
    if components is not None:
        activated = [image for image in upgrade.needed[::-1] if image.key in progress.writes]
        upgrade.observe(await upgrade.confirm_identity(), components, by=activated)
        _raise_if_manifest_is_wrong(upgrade, images, components)
    if problem:
        raise DeviceError(problem)


def _raise_if_manifest_is_wrong(
    upgrade: DeviceUpgrade, images: list[Image], components: Components
) -> None:
    """Blame the manifest if the only off-target components are ones that the device never had."""
    versions = versions_of(components)
    wrong = {name: image for image in images for name in image.off_target(versions)}
    if wrong and all(name in upgrade.progress.absent and name not in versions for name in wrong):
        name, image = next(iter(wrong.items()))
        bundle = upgrade.context.known.bundle_of(image, upgrade.release)
        raise UnsupportedDeviceError(
            f"no component matches {some(list(wrong))}, before the upgrade or after it. The "
            f"manifest of {bundle} expects that of {image.file}, so "
            f"correct its `expect`. {suggest(name, versions)}"
        )


def _wrong_firmware(images: list[Image], components: Components) -> str:
    versions = versions_of(components)
    wrong = [
        f"{name} is {versions[name] or 'blank'}, not {spellings[0]}"
        if name in versions
        else f"no component matches {name}"
        for image in images
        for name, spellings in image.off_target(versions).items()
    ]
    problem = some(wrong, 3) or stray_images(images, components)
    return problem and f"it failed verification: {problem}"


async def _health_problem(upgrade: DeviceUpgrade) -> str:
    """Describe why the device is not healthy, or return an empty string."""
    if upgrade.device.kind is Kind.POWER:
        return ""
    system = await upgrade.system()
    if not upgrade.context.keeps_power and not is_up(upgrade, system):
        return "it failed verification: it is not up"
    if not (
        upgrade.progress.drained or (upgrade.context.only_inspects and upgrade.progress.suspect)
    ):
        return ""  # it was on target already, and we have changed nothing
    upgrade.progress.earlier_faults = []
    if problem := describe_new_faults(upgrade.progress, await health.faults(upgrade, system)):
        return problem
    is_away = not upgrade.context.keeps_power and await upgrade.context.guard.agent_is_down(
        upgrade.device
    )
    return AGENT_DOWN if is_away else ""
