"""Compare the last scan with the targets, and sort each pod and device by what it needs.

Converging acts with nobody watching. So whatever is in doubt is left alone, and listed with its
reason: a downgrade, an unknown direction, a banned bundle, and anything that failed before.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.plans.given_up import called_off, failed_devices
from rollout.control.state.halts import halt_in_force
from rollout.control.state.restores import needs_recovery
from rollout.control.state.rollout import being_repaired, live_rollouts
from rollout.db.tables import (
    BaselineChangeRow,
    ClaimRow,
    DeviceRow,
    HoldRow,
    PodRow,
    RolloutRow,
    TargetRow,
)
from rollout.files.images import ImageStore
from rollout.inventory.bans import ban_on
from rollout.inventory.baselines import mismatched_devices
from rollout.inventory.devices import devices_of
from rollout.inventory.directives import frozen_pods, pinned_pods, pod_targets
from rollout.inventory.missing_images import Needs
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Device
from rollout.model.documents.directives import Convergence
from rollout.model.errors import Conflict
from rollout.model.platform import Kind
from rollout.model.release import Release
from rollout.model.stamps import expects
from rollout.model.states import IN_FLIGHT, NOT_OUT_YET, HoldPurpose, PodStep, Purpose
from rollout.model.text import command
from rollout.model.upgrade_path import UpgradePath

_FORCE = "`rollout repair` would force it"


@dataclass
class Gaps:
    """Holds the work that converging should start, and what it leaves alone."""

    found: Convergence = field(default_factory=Convergence)
    to_upgrade: dict[str, list[str]] = field(default_factory=dict)  # pods, by bundle
    switches: dict[str, list[str]] = field(default_factory=dict)  # to upgrade, by bundle
    to_repair: list[str] = field(default_factory=list)
    pod_of_switch: dict[str, str] = field(default_factory=dict)  # for those to repair
    live: set[str] = field(default_factory=set)  # the rollouts that it has allowed for


def find_gaps(
    session: Session, pods: Sequence[str], store: ImageStore, unread: Mapping[str, str]
) -> Gaps:
    """Return what these pods need. `unread` has the devices that the scan failed on."""
    if reason := needs_recovery(session):
        raise Conflict(f"Nothing can start, because {reason}.")
    survey = _Survey(session, pods, store, unread)
    for pod in session.scalars(select(PodRow).order_by(PodRow.name)):
        if pod.name in survey.members:
            survey.add(pod)
    survey.gaps.found.under_way = sorted(set(survey.gaps.found.under_way))
    return survey.gaps


def being_upgraded(session: Session) -> dict[str, list[RolloutRow]]:
    """Return the live rollouts, other than repairs, that may still change each pod."""
    # `resume` tries a blocked pod again, and a rollback would take an upgraded one.
    to_do, upgrades = NOT_OUT_YET | IN_FLIGHT | {PodStep.BLOCKED}, defaultdict(list)
    for rollout in live_rollouts(session):
        for pod in () if rollout.row.repairs else rollout.pods():
            if pod.step in to_do or rollout.row.rolling_back:
                upgrades[pod.pod].append(rollout.row)
    return upgrades


class _Survey:
    def __init__(
        self, session: Session, pods: Sequence[str], store: ImageStore, unread: Mapping[str, str]
    ) -> None:
        self.gaps = Gaps(live={rollout.id for rollout in live_rollouts(session)})
        self.members: dict[str, list[Device]] = defaultdict(list)
        for device in devices_of(session, pods):
            self.members[device.pod] += [device] if device.excluded is None else []
        self._waiting, self._for_a_person = self.gaps.found.waiting, self.gaps.found.needs_a_person
        self._unread = unread
        self._needs, self._platforms = Needs(session, store), stored_platforms(session)
        self._known = self._needs.known
        self._targets, self._pinned = pod_targets(session), pinned_pods(session)
        self._frozen, self._halt = frozen_pods(session), halt_in_force(session)
        self._mismatched = mismatched_devices(session, pods)
        self._upgrading, self._repairing = being_upgraded(session), being_repaired(session)
        self._claims = dict(session.execute(select(ClaimRow.pod, ClaimRow.rollout)).all())
        unhealthy = select(HoldRow.node, HoldRow.rollout).filter_by(purpose=HoldPurpose.UNHEALTHY)
        self._held = dict(session.execute(unhealthy).all())
        unlisted = select(DeviceRow.name).where(DeviceRow.other_hardware.is_not(None))
        self._unlisted = set(session.scalars(unlisted))
        self._failed, self._called_off = failed_devices(session), called_off(session)
        self._earlier = self._known.release(sorted(bundles_once_wanted(session))).images
        self._ban_on = cache(lambda *layers: ban_on(session, layers))
        self._wanted, self._doubt = cache(self._known.wanted), cache(self._find_doubt)

    def add(self, pod: PodRow) -> None:
        """Sort a pod and its devices."""
        if pod.name in self._claims:
            self.gaps.found.under_way.append(self._claims[pod.name])
        elif pod.handed_off:
            self._waiting[pod.name] = f"it was {pod.handed_off}"
        elif pod.quarantined_by:
            see = command("status", pod.quarantined_by, "--pod", pod.name)
            self._for_a_person[pod.name] = f"it is quarantined. See `{see}`"
        else:
            sound = [d for d in self.members[pod.name] if self._add_device(pod, d)]
            self._repair_only_with_switches(pod, sound)
            self._add_held_nodes(pod, sound)
            self._add_upgrade(pod, sound)

    def _add_device(self, pod: PodRow, device: Device) -> bool:
        """List a device that needs something of its own. Return True if it needs nothing."""
        name = device.name
        is_left_behind = bool(self._held.get(device.node or ""))
        if name in self._repairing:
            self.gaps.found.under_way.append(self._repairing[name])
        elif name in self._unlisted:
            self._for_a_person[name] = self._mismatched[name].why
        elif name in self._unread or not self._needs.is_scanned(device):
            self._for_a_person[name] = self._unread.get(name, "no scan has read it")
        elif name not in self._mismatched and not is_left_behind:
            return True
        elif why := self._why_not_repaired(pod, device):
            self._for_a_person[name] = why
        elif why := self._why_not_now(pod):
            self._waiting[name] = why
        else:
            self.gaps.to_repair.append(name)
        return False

    def _why_not_repaired(self, pod: PodRow, device: Device) -> str | None:
        if device.name in self._failed:
            return self._failed[device.name][1]
        if not pod.layers:
            return "its pod has no baseline to bring it to. Add the bundle that the pod runs"
        if (stopped := self._called_off.get((pod.name, None))) and device.name in stopped.devices:
            return f"{stopped.why}. Run `rollout repair` when it should go ahead"
        return self._ban_on(*pod.layers) or self._why_in_doubt(
            pod, self._known.release(pod.layers), [device], _FORCE
        )

    def _repair_only_with_switches(self, pod: PodRow, sound: list[Device]) -> None:
        """Take back a pod's repairs unless each of its switches is sound or is repaired too.

        A repair may take the whole pod out, and then brings every device to the baseline.
        """
        devices, to_repair = self.members[pod.name], self.gaps.to_repair
        repaired = [d.name for d in devices if d not in sound and d.name in to_repair]
        switches = [device for device in devices if repaired and device.kind is Kind.SWITCH]
        self.gaps.pod_of_switch |= {d.name: pod.name for d in switches if d.name in repaired}
        if unsound := [d.name for d in switches if d not in sound and d.name not in repaired]:
            listed, why = self._waiting, f"waits for its pod's switch {unsound[0]}"
        elif doubt := self._why_in_doubt(pod, self._known.release(pod.layers), switches, _FORCE):
            listed, why = self._for_a_person, f"on its pod's switches, {doubt}"
        else:
            return
        for name in repaired:
            to_repair.remove(name)
            listed[name] = why

    def _add_held_nodes(self, pod: PodRow, sound: list[Device]) -> None:
        """List a pod that a scan holds, although nothing in it is replaced or differs any more."""
        is_explained = any(d.kind is Kind.SWITCH and d not in sound for d in self.members[pod.name])
        if not is_explained and any(device.node in self._held for device in sound):
            verify = command("pod", "verify", pod.name)
            self._for_a_person[pod.name] = f"a scan has held it. Run `{verify}`"

    def _add_upgrade(self, pod: PodRow, sound: list[Device]) -> None:
        targets, platform = self._targets.get(pod.name, []), self._platforms[pod.platform]
        lacking = [
            target
            for target in targets
            if self._needs.of_pod(self._wanted(target.bundle, tuple(pod.layers)), platform, sound)
        ]
        if not lacking:
            self.gaps.found.on_target += bool(targets and sound == self.members[pod.name])
        elif pod.name in self._pinned:
            self._waiting[pod.name] = self._pinned[pod.name]
        # A fix is urgent, so it goes first, and it doesn't wait for a rollout that may take days.
        for target in () if pod.name in self._pinned else reversed(lacking):
            if self._add_step(pod, target):
                return

    def _add_step(self, pod: PodRow, target: TargetRow) -> bool:
        """List a pod for one of its targets. Return True unless that needs a person."""
        bundle, is_fix = target.bundle, self._known.bundles[target.bundle].is_fix
        busy = [
            row.id
            for row in self._upgrading.get(pod.name, ())
            if row.bundle == bundle or row.purpose is Purpose.ROLLBACK or not is_fix
        ]
        if busy:
            self.gaps.found.under_way += busy
        elif why := self._why_not_upgraded(pod, target):
            self._for_a_person[pod.name] = why
            return False
        elif why := self._why_not_now(pod):
            self._waiting[pod.name] = why
        else:
            self.gaps.to_upgrade.setdefault(bundle, []).append(pod.name)
        return True

    def _why_not_upgraded(self, pod: PodRow, target: TargetRow) -> str | None:
        devices, bundle = self.members[pod.name], target.bundle
        stopped = self._called_off.get((pod.name, bundle))
        if stopped and stopped.at > target.created_at:
            return f"{stopped.why}. Set the target again when it should go ahead"
        for device in devices:
            failed_with, why = self._failed.get(device.name, (None, ""))
            is_unknown = device.name in self._unread or not self._needs.is_scanned(device)
            if failed_with == bundle:
                return f"{device.name}: {why}"
            if is_unknown and device.kind is Kind.SWITCH:
                return f"its switch {device.name} has not been read"
        return self._ban_on(bundle) or self._why_in_doubt(
            pod,
            self._wanted(bundle, tuple(pod.layers)),
            filter(self._needs.is_scanned, devices),
            "`rollout plan` and `start` would do it",
        )

    def _why_in_doubt(
        self, pod: PodRow, release: Release, devices: Iterable[Device], otherwise: str
    ) -> str | None:
        """Return why a change might be a downgrade, or None if none can be."""
        paths = self._needs.paths(release, self._platforms[pod.platform], list(devices))
        return next(
            (f"{why}. {otherwise}" for path, _ in paths if (why := self._doubt(path))), None
        )

    def _find_doubt(self, path: UpgradePath) -> str | None:
        for change in path.changes:
            what = f"{change.component} {change.old}"
            if change.direction == "down":
                return f"{what} is newer than {change.new}"
            is_ours = not change.old or any(
                expects(image, change.component, change.old)
                for image in self._earlier
                if image.kind is path.start.kind
            )
            if change.direction == "unknown" and not is_ours:
                return f"{what} is in no earlier target or baseline, so it may be the newer one"
        return None

    def _why_not_now(self, pod: PodRow) -> str | None:
        return f"everything is {self._halt}" if self._halt else self._frozen.get(pod.name)


def bundles_once_wanted(session: Session) -> set[str]:
    """Return the bundles that have ever been a target or a baseline."""
    layers = session.scalars(select(BaselineChangeRow.layers))
    return {*session.scalars(select(TargetRow.bundle)), *(n for each in layers for n in each)}
