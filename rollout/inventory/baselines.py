"""Finds which known bundle each pod runs, and which of its devices differ from the rest."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import IN_USE, ClaimRow, DeviceRow, PodRow, RolloutPodRow
from rollout.inventory.bundles import restore
from rollout.inventory.devices import devices_of
from rollout.inventory.drift import differences
from rollout.inventory.missing_images import Needs
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Device
from rollout.model.platform import Kind
from rollout.model.states import PodStep

Layers = tuple[str, ...]


class Mismatch(NamedTuple):
    device: Device
    why: str
    is_new: bool = True  # other hardware, and not only other firmware


def pods_being_changed(session: Session) -> set[str]:
    """Return the pods whose devices a rollout is writing or restarting now."""
    steps = (PodStep.OUT, PodStep.PATCHING, PodStep.FINISHING)
    return set(session.scalars(select(RolloutPodRow.pod).where(RolloutPodRow.step.in_(steps))))


class _Comparison:
    """Compares pods' last scans with layers of bundles. A quarantined pod is left out."""

    def __init__(self, session: Session, pods: Collection[str]) -> None:
        self.needs, self.platforms = Needs(session), stored_platforms(session)
        self.known = self.needs.known
        self.release, self.images = cache(self.known.release), cache(self._count_images)
        self.fixes = [name for name, bundle in self.known.bundles.items() if bundle.is_fix]
        self.members: dict[str, list[Device]] = defaultdict(list)
        for device in devices_of(session, list(pods)):
            self.members[device.pod] += [device] if device.excluded is None else []
        rows = session.scalars(select(PodRow).filter_by(quarantined_by=None).order_by(PodRow.name))
        self.pods = [pod for pod in rows if pod.name in self.members]
        replaced = select(DeviceRow.name).where(IN_USE, DeviceRow.replaced_at.is_not(None))
        self.replaced = set(session.scalars(replaced))

    def _count_images(self, layers: Layers, platform: str) -> int:
        release = self.release(layers)
        return sum(len(release.images_for(self.platforms[platform], kind)) for kind in Kind)

    def scanned(self, pod: PodRow) -> list[Device]:
        return list(filter(self.needs.is_scanned, self.members[pod.name]))

    def off(self, pod: PodRow, layers: Layers, devices: Sequence[Device]) -> list[Device]:
        """Return the devices that lack any image of these layers."""
        release, platform = self.release(layers), self.platforms[pod.platform]
        if not self.needs.of_pod(release, platform, devices):
            return []
        return [device for device in devices if self.needs.of_pod(release, platform, [device])]

    def runs(self, pod: PodRow, layers: Layers, devices: Sequence[Device]) -> bool:
        """Return whether the layers have images for the devices, and most of each kind has them."""
        off, platform = self.off(pod, layers, devices), self.platforms[pod.platform]
        kinds = {d.kind for d in devices if self.release(layers).images_for(platform, d.kind)}
        return bool(kinds) and all(2 * _count(off, kind) < _count(devices, kind) for kind in kinds)


def _count(devices: Sequence[Device], kind: Kind) -> int:
    return sum(device.kind is kind for device in devices)


def find_baselines(session: Session, pods: Collection[str] | None = None) -> None:
    """Give each pod that the last scan shows to run a known bundle that bundle as its baseline.

    A pod with no baseline needs only most of its devices to match. To change a baseline, every
    device must, and none may be a replacement that has not been verified.
    """
    names = set(session.scalars(select(PodRow.name)) if pods is None else pods)
    compare = _Comparison(session, names - set(session.scalars(select(ClaimRow.pod))))
    for pod in compare.pods:
        devices = compare.scanned(pod)
        has_one, least = any(name not in compare.fixes for name in pod.layers), 1
        if has_one:
            is_unsure = any(device.name in compare.replaced for device in devices)
            if is_unsure or len(devices) < len(compare.members[pod.name]):
                continue
            if compare.runs(pod, tuple(pod.layers), devices):  # but another may say more
                least += compare.images(tuple(pod.layers), pod.platform)
        for layers in _candidates(compare, pod, devices, least):
            if not (has_one and compare.off(pod, layers, devices)):
                restore(session, pod, list(layers), compare.known)
                break


def _candidates(
    compare: _Comparison, pod: PodRow, devices: list[Device], least: int
) -> Iterator[Layers]:
    """Yield the layers that most of the devices run, from the most images down to `least`."""
    whole = (name for name in reversed(compare.known.bundles) if name not in compare.fixes)
    images = {name: compare.images((name,), pod.platform) for name in whole}
    for name in sorted((n for n in images if images[n] >= least), key=lambda n: -images[n]):
        fixes = (fix for fix in compare.fixes if compare.runs(pod, (fix,), devices))
        if compare.runs(pod, layers := (name, *fixes), devices):
            yield layers


def mismatched_devices(session: Session, pods: Collection[str]) -> dict[str, Mismatch]:
    """Return the devices that must be verified before they run jobs, by name.

    They are unlisted hardware, replacements, and those on other firmware than most of their pod.
    """
    compare = _Comparison(session, set(pods) - pods_being_changed(session))
    unlisted = select(DeviceRow.name, DeviceRow.other_hardware)
    other = dict(session.execute(unlisted.where(DeviceRow.other_hardware.is_not(None))).all())
    found = {}
    for pod in compare.pods:
        for device in _minority(compare, pod) if pod.layers else ():
            found[device.name] = Mismatch(
                device, "its firmware differs from the rest of its pod", False
            )
        for device in compare.members[pod.name]:
            if why := other.get(device.name):
                found[device.name] = Mismatch(device, why)
            elif device.name in compare.replaced:
                found[device.name] = Mismatch(device, "it was replaced, and has not been verified")
    return found


def switches_to_verify(session: Session, pods: Collection[str]) -> dict[str, set[str]]:
    """Return the mismatched switches of each pod that has any. None of its trays may be freed."""
    switches = defaultdict(set)
    for name, each in mismatched_devices(session, pods).items() if pods else ():
        if each.device.kind is Kind.SWITCH:
            switches[each.device.pod].add(name)
    return switches


def _minority(compare: _Comparison, pod: PodRow) -> list[Device]:
    """Return the few devices that report other versions than the pod's layers.

    A pod may be mixed in its fixes, so having one more or fewer is no difference.
    """
    devices, layers = compare.scanned(pod), tuple(pod.layers)
    off = compare.off(pod, layers, devices)
    base = tuple(name for name in layers if name not in compare.fixes)
    off = compare.off(pod, base, off)
    off = [device for device in off if 2 * _count(off, device.kind) < _count(devices, device.kind)]
    firmware = {device.name: compare.needs.versions(device) for device in off}
    wrong = differences(compare.release(layers), compare.platforms[pod.platform], off, firmware)
    # A host that is off lists fewer components, which is not other firmware.
    return [d for d in off if any(firmware[d.name].get(name) for name in wrong[d.name])]
