"""Compares the fleet's last scan with the firmware that it should run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.db.tables import FirmwareChangeRow, PodRow
from rollout.inventory.bundles import catalogue, find_bundle
from rollout.inventory.devices import all_firmware, devices_of
from rollout.inventory.platforms import stored_platforms
from rollout.model.bundle import Image, is_one_of
from rollout.model.device import Device
from rollout.model.documents.inventory import Drift
from rollout.model.platform import Platform
from rollout.model.release import Release

Firmware = Mapping[str, Mapping[str, str | None]]  # by device, then by component


def images_to_compare(release: Release, platform: Platform, device: Device) -> list[Image]:
    """Return the images to compare a device with.

    Hardware that no image fits is compared with all of them, so that it never looks up to date.
    """
    hardware = device.hardware
    fits = hardware and not release.mismatch(platform, device.kind, hardware)
    return release.images_for(platform, device.kind, hardware if fits else None)


def differences(
    release: Release, platform: Platform, devices: Sequence[Device], firmware: Firmware
) -> dict[str, dict[str, list[str]]]:
    """Return each device's off-target components, with the versions that they should have.

    A device that was never scanned has no versions, so all of its components are off target.
    """
    images: dict[object, list[Image]] = {}
    found = {}
    for device in devices:
        model = (device.kind, device.manufacturer, device.part_number)
        if model not in images:
            images[model] = images_to_compare(release, platform, device)
        versions = device.with_aliases(firmware.get(device.name, {}))
        found[device.name] = {
            n: to for i in images[model] for n, to in i.off_target(versions).items()
        }
    return found


def find_drift(session: Session, pods: Sequence[str], bundle: str | None) -> Drift:
    """Compare pods with a bundle, or with their own baselines if `bundle` is None."""
    if bundle:
        find_bundle(session, bundle)
    known, platforms, firmware = (
        catalogue(session),
        stored_platforms(session),
        all_firmware(session),
    )
    members: dict[str, list[Device]] = defaultdict(list)
    for device in devices_of(session, pods):
        members[device.pod].append(device)
    drift: dict[str, list[Any]] = {
        key: [] for key in ("off_baseline", "mixed_pods", "not_scanned", "no_baseline")
    }
    for pod in session.scalars(select(PodRow).order_by(PodRow.name)):
        if pod.name not in members:
            continue
        scanned = [device for device in members[pod.name] if firmware.get(device.name)]
        drift["not_scanned"] += [d.name for d in members[pod.name] if not firmware.get(d.name)]
        release = known.wanted(bundle, pod.layers) if bundle else known.release(pod.layers)
        if not release.bundles:
            drift["no_baseline"].append(pod.name)
        by_name = {device.name: device for device in scanned}
        for name, wrong in differences(release, platforms[pod.platform], scanned, firmware).items():
            versions = by_name[name].with_aliases(firmware[name]) if wrong else {}
            drift["off_baseline"] += [
                {"pod": pod.name, "device": name, "component": component}
                | {"version": versions.get(component), "expected": expected}
                for component, expected in wrong.items()
            ]
        drift["mixed_pods"] += _mixed(pod.name, scanned, firmware, release)
    names = {device.name for devices in members.values() for device in devices}
    return Drift(**drift, unexplained_changes=_unexplained(session, names))


def _mixed(pod: str, devices: list[Device], firmware: Firmware, release: Release) -> list[Any]:
    """Return the components that run more than one version within a pod.

    Each manufacturer has its own versions, so only devices of one kind and make are compared.
    """
    seen: dict[tuple[object, ...], set[str]] = defaultdict(set)
    for device in devices:
        for component, version in firmware[device.name].items():
            seen[component, device.kind, device.manufacturer].update([version] if version else [])
    spellings = [each for image in release.images for each in image.expect.values()]
    return [
        {"pod": pod, "component": key[0], "versions": sorted(versions)}
        for key, versions in seen.items()
        if len({version.casefold() for version in versions}) > 1
        and not any(all(is_one_of(version, same) for version in versions) for same in spellings)
    ]


def _unexplained(session: Session, devices: set[str]) -> list[Any]:
    """Return the version changes that no rollout made, and that are still in place."""
    history = FirmwareChangeRow
    latest = select(func.max(history.id)).group_by(history.device, history.component)
    changes = select(history).where(
        history.id.in_(latest),
        history.rollout.is_(None),
        history.previous.is_not(None),
        history.version.is_not(None),
    )
    return [
        {key: getattr(change, key) for key in ("device", "component", "previous", "version")}
        | {"seen_at": change.seen_at.isoformat()}
        for change in session.scalars(changes.order_by(history.id))
        if change.device in devices
    ]
