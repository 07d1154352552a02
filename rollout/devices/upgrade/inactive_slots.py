"""Tell from a device's inactive firmware slots which images are staged or armed."""

from rollout.devices.drivers.components import Component, Components, versions_of
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.model.bundle import Image, is_one_of
from rollout.model.text import some


def to_change(image: Image, components: Components) -> list[tuple[Component, list[str]]]:
    """List the image's off-target components, each with the versions that it should report."""
    wrong = image.off_target(versions_of(components))
    return [(components[name], wrong[name]) for name in wrong if name in components]


def is_tainted(upgrade: DeviceUpgrade, image: Image, components: Components) -> bool:
    """Return whether a slot may hold a banned image under the version that we now want.

    Such a slot must be rewritten: a device arms whatever is staged under the right version, without
    comparing the bytes.
    """
    banned = [
        v for sha, each in upgrade.context.tainted.items() if sha != image.sha256 for v in each
    ]
    return any(
        part.inactive_slot_holds(state, wanted) and is_one_of(part.inactive_version, banned)
        for part, wanted in to_change(image, components)
        for state in ("Staged", "PendingActivation")
    )


def stray_images(images: list[Image], components: Components) -> str:
    """Describe any other firmware that is armed for these images' components.

    A device that is on target is not healthy if its next power cycle would take it off target.
    """
    armed = {
        name: part.inactive_version
        for name, part in components.items()
        if part.inactive_state == "PendingActivation" and part.inactive_version
        if not is_one_of(part.version, [part.inactive_version])
    }
    stray = [
        f"{name} {armed[name]}" for i in images for name in i.off_target(armed) if name in armed
    ]
    return f"other firmware is armed for its next power cycle: {some(stray)}" if stray else ""


def is_writing(components: Components) -> bool:
    return any(part.inactive_state == "WriteInProgress" for part in components.values())


def shows_slots(image: Image, components: Components) -> bool:
    """Return whether the device reports the slots that would show the image as written."""
    parts = to_change(image, components)
    is_whole = len(parts) == len(image.off_target(versions_of(components)))
    return is_whole and all(part.inactive_state for part, _ in parts)


def slot_lacks_image(image: Image, components: Components, state: str) -> bool:
    """Return whether some slot shows that the image has not reached this state."""
    return any(
        part.inactive_state and not part.inactive_slot_holds(state, wanted)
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
        if stageable and all(
            part.inactive_slot_holds("Staged", wanted) for part, wanted in stageable
        ):
            progress.staged.append(image.key)
        is_armed = not slot_lacks_image(image, components, "PendingActivation")
        if shows_slots(image, components) and is_armed and not stray_images([image], components):
            progress.armed.append(image.key)
