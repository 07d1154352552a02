"""What a device's inactive firmware slots say of the images that it is to get."""

from rollout.devices.drivers.components import Component, Components, versions_of
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.model.bundle import Image, is_one_of
from rollout.model.text import some


def to_change(image: Image, components: Components) -> list[tuple[Component, list[str]]]:
    """The image's components that are off target, each with the versions that it should report."""
    wrong = image.off_target(versions_of(components))
    return [(components[name], wrong[name]) for name in wrong if name in components]


def is_tainted(upgrade: DeviceUpgrade, image: Image, components: Components) -> bool:
    """A device arms whatever is staged under the right version, without comparing the bytes."""
    banned = [
        v for sha, each in upgrade.context.tainted.items() if sha != image.sha256 for v in each
    ]
    return any(
        part.spare_holds(state, wanted) and is_one_of(part.spare_version, banned)
        for part, wanted in to_change(image, components)
        for state in ("Staged", "PendingActivation")
    )


def stray_images(images: list[Image], components: Components) -> str:
    """A device on target is not sound while its next power cycle would take it off."""
    armed = {
        name: part.spare_version
        for name, part in components.items()
        if part.spare_state == "PendingActivation" and part.spare_version
        if not is_one_of(part.version, [part.spare_version])
    }
    stray = [
        f"{name} {armed[name]}" for i in images for name in i.off_target(armed) if name in armed
    ]
    return f"other firmware is armed for its next power cycle: {some(stray)}" if stray else ""


def is_writing(components: Components) -> bool:
    return any(part.spare_state == "WriteInProgress" for part in components.values())


def shows_slots(image: Image, components: Components) -> bool:
    """Whether the slots can show that the image was written."""
    parts = to_change(image, components)
    is_whole = len(parts) == len(image.off_target(versions_of(components)))
    return is_whole and all(part.spare_state for part, _ in parts)


def lacks_it(image: Image, components: Components, state: str) -> bool:
    """Whether a slot shows that the image has not reached this state."""
    return any(
        part.spare_state and not part.spare_holds(state, wanted)
        for part, wanted in to_change(image, components)
        if part.stageable or state != "Staged"
    )


def record_slots(upgrade: DeviceUpgrade, components: Components) -> None:
    """Record which of the needed images are already in the inactive slots, or already active."""
    progress = upgrade.progress
    progress.staged, progress.armed = [], []
    for image in upgrade.needed:
        parts = to_change(image, components)
        stageable = [(part, wanted) for part, wanted in parts if part.stageable]
        if stageable and all(part.spare_holds("Staged", wanted) for part, wanted in stageable):
            progress.staged.append(image.key)
        is_armed = not lacks_it(image, components, "PendingActivation")
        if shows_slots(image, components) and is_armed and not stray_images([image], components):
            progress.armed.append(image.key)
