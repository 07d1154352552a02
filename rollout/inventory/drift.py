"""Compares the fleet's last scan with the firmware that it should run."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, aliased

from rollout.db.tables import FirmwareChangeRow
from rollout.inventory.bundles import find_bundle
from rollout.inventory.directives import pinned_pods, pod_targets
from rollout.inventory.selectors import Selection
from rollout.inventory.survey import Alike, Survey, SurveyedPod, oldest_read
from rollout.inventory.switch_records import add_switch_drift
from rollout.model.bundle import Image, is_one_of
from rollout.model.device import Device
from rollout.model.documents.inventory import Drift
from rollout.model.platform import Platform
from rollout.model.release import Release
from rollout.model.upgrade_path import Change

Firmware = Mapping[str, Mapping[str, str | None]]  # by device, then by component
Record = dict[str, Any]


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


class Comparer:
    """Compares a survey's devices with their baselines and targets, once for identical ones."""

    def __init__(self, session: Session, survey: Survey) -> None:
        self._needs, known = survey.needs, survey.needs.known
        self.pinned = pinned_pods(session)
        # A pin keeps a pod on what it runs, so its targets don't apply.
        self.targets = {
            pod: [row.bundle for row in rows]
            for pod, rows in pod_targets(session).items()
            if pod not in self.pinned
        }
        self._release, self._wanted = cache(known.release), cache(known.wanted)
        self._wrong: dict[object, dict[str, list[str]]] = {}

    def release(self, pod: SurveyedPod, bundle: str | None = None) -> Release:
        """Return what a bundle asks of a pod, or else the pod's baseline."""
        layers = tuple(pod.row.layers)
        return self._wanted(bundle, layers) if bundle else self._release(layers)

    def off(self, release: Release, pod: SurveyedPod, alike: Alike) -> dict[str, list[str]]:
        """Return the components that differ from a release, with the versions that it accepts."""
        device = alike.devices[0]
        if (key := self._needs.path(release, pod.platform, device)) not in self._wrong:
            firmware = {device.name: alike.versions}
            self._wrong[key] = differences(release, pod.platform, [device], firmware)[device.name]
        return self._wrong[key]

    def changes(self, bundle: str, pod: SurveyedPod, alike: Alike) -> list[Change]:
        """Return what rolling out a bundle would change, as `converge` works it out."""
        return self._needs.path(self.release(pod, bundle), pod.platform, alike.devices[0]).changes


def find_drift(session: Session, selection: Selection, bundle: str | None) -> Drift:
    """Compare devices with a bundle, or with their baselines and targets if `bundle` is None."""
    if bundle:
        find_bundle(session, bundle)
    survey = Survey(session, selection)
    compare = Comparer(session, survey)
    drift: dict[str, list[Any]] = defaultdict(list)
    for pod in survey.pods:
        name, release = pod.row.name, compare.release(pod, bundle)
        targets = [] if bundle else compare.targets.get(name, [])
        drift["not_scanned"] += [device.name for device in pod.unread]
        drift["no_baseline"] += [] if release.bundles else [name]
        drift["not_compared"] += [] if release.bundles or targets else [name]
        drift["mixed_pods"] += _mixed(pod, release)
        drift["off_baseline"] += _by_device(pod, partial(_off_release, compare, release, pod))
        drift["off_target"] += _by_device(pod, partial(_off_targets, compare, targets, pod))
    found = Drift(
        **drift,
        unexplained_changes=_unexplained(session, survey.devices),
        unknown=survey.unknown,
        replaced=survey.replaced,
        oldest_read=oldest_read(survey.read_times()),
    )
    return add_switch_drift(session, found, selection.switches, bundle)


def _by_device(pod: SurveyedPod, judge: Callable[[Alike], list[Record]]) -> list[Record]:
    """Judge each group of a pod once, and return a record for each device and component."""
    found = {device.name: each for a in pod.read for each in [judge(a)] for device in a.devices}
    return [
        {"pod": pod.row.name, "device": name} | record
        for name in sorted(found)
        for record in found[name]
    ]


def _off_release(
    compare: Comparer, release: Release, pod: SurveyedPod, alike: Alike
) -> list[Record]:
    return [
        {"component": name, "version": alike.versions.get(name), "expected": expected}
        for name, expected in compare.off(release, pod, alike).items()
    ]


def _off_targets(
    compare: Comparer, targets: Sequence[str], pod: SurveyedPod, alike: Alike
) -> list[Record]:
    # A fix comes after the target that it goes on top of, and so has the last word.
    changes = {c.component: (c, to) for to in targets for c in compare.changes(to, pod, alike)}
    return [
        {"component": name, "version": change.old, "expected": [change.new]}
        | {"target": target, "direction": change.direction}
        for name, (change, target) in changes.items()
    ]


def _mixed(pod: SurveyedPod, release: Release) -> list[Record]:
    """Return the components that run more than one version within a pod.

    Each manufacturer has its own versions, so only devices of one kind and make are compared.
    """
    seen: dict[tuple[object, ...], set[str]] = defaultdict(set)
    for alike in pod.read:
        device = alike.devices[0]
        for component, version in alike.listed.items():
            seen[component, device.kind, device.manufacturer].update([version] if version else [])
    spellings = [each for image in release.images for each in image.expect.values()]
    return [
        {"pod": pod.row.name, "component": key[0], "versions": sorted(versions)}
        for key, versions in seen.items()
        if len({version.casefold() for version in versions}) > 1
        and not any(all(is_one_of(version, same) for version in versions) for same in spellings)
    ]


def _unexplained(session: Session, devices: Container[str]) -> list[Any]:
    """Return the version changes that no rollout made, and that are still in place."""
    history, later = FirmwareChangeRow, aliased(FirmwareChangeRow)
    same_part = (later.device == history.device) & (later.component == history.component)
    changes = select(history).where(
        ~select(later.id).where(same_part, later.id > history.id).exists(),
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
