"""Plan and start repairs. A repair is a rollout that forces pods' own baselines onto devices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.plans import plans
from rollout.control.state.holds import holds_on, record_holds
from rollout.control.state.rollout import RolloutRecord, being_repaired
from rollout.db.command_log import Operator
from rollout.db.tables import ComponentRow, DeviceRow, HoldRow, PodRow, RolloutRow
from rollout.files.home import Home
from rollout.inventory.bans import refuse_if_banned
from rollout.inventory.baselines import switches_to_verify
from rollout.inventory.bundles import catalogue
from rollout.inventory.devices import devices_of, find_device
from rollout.inventory.drift import differences
from rollout.inventory.firmware import forget_hardware, record_observations
from rollout.inventory.in_use import refuse_if_claimed
from rollout.inventory.platforms import stored_platforms
from rollout.model.bundle import Image, is_one_of
from rollout.model.device import EMPTY_SLOT, Device
from rollout.model.errors import Conflict
from rollout.model.jobs import Snapshot, jobs_that_may_be_on
from rollout.model.observations import Observation
from rollout.model.plan import Plan
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.model.states import HoldPurpose, Mode, Purpose
from rollout.model.text import some
from rollout.planning.plan import make_plan


@dataclass(frozen=True)
class Allowances:
    """These are the refusals that the operator has overridden for a repair."""

    take_over: bool = False
    mixed: bool = False
    other_hardware: bool = False  # than the inventory lists


@dataclass(frozen=True)
class DeviceRepair:
    """This holds what one device needs, by what was just read from it."""

    device: Device
    observation: Observation  # of the hardware that is in its slot now
    changes: dict[str, list[str]]
    images: list[Image]
    takes_over: str | None  # someone else's label


@dataclass(frozen=True)
class Repair:
    """This holds a repair that has been planned but not started."""

    plan: Plan
    policy: Policy


def device_to_repair(session: Session, name: str) -> tuple[Device, Platform]:
    """Return the device and its platform. Raise Conflict if it can't be repaired now."""
    pod = session.get_one(PodRow, find_device(session, name).pod)
    device = next(device for device in devices_of(session, [pod.name]) if device.name == name)
    if device.excluded is not None:
        fix = "replace" if device.excluded == EMPTY_SLOT else "exclude --lift"
        raise Conflict(f"{name} is excluded. Run `rollout inventory {fix}` on it first.")
    refuse_if_claimed(session, pod.name)
    refuse_if_being_repaired(session, [name])
    refuse_if_banned(session, intended_layers(session, pod))
    return device, stored_platforms(session)[pod.platform]


def refuse_if_being_repaired(session: Session, names: Sequence[str]) -> None:
    under_way = being_repaired(session)
    if name := next((name for name in names if name in under_way), None):
        raise Conflict(f"Rollout {under_way[name]} is already repairing {name}. Wait, or abort it.")


def check_repair(
    session: Session,
    device: Device,
    observation: Observation,
    snapshot: Snapshot,
    allow: Allowances,
) -> DeviceRepair:
    """Work out what a device needs. Raise Conflict if something stands in the way."""
    serial = observation.hardware.serial
    same_serial = select(DeviceRow.name).where(
        DeviceRow.serial == serial, DeviceRow.name != device.name
    )
    if serial != device.serial and (other := session.scalar(same_serial)):
        raise Conflict(
            f"The device at {device.bmc} has the serial number of {other}. Correct the addresses; "
            f"or if it was moved, import {other}'s new serial number first."
        )
    label = _label_to_take_over(session, device, snapshot, allow.take_over)
    pod = session.get_one(PodRow, device.pod)
    release = catalogue(session).release(intended_layers(session, pod))
    found = replace(device, **asdict(observation.hardware), discovery=observation.discovery)
    platform = stored_platforms(session)[pod.platform]
    changes = differences(release, platform, [found], {device.name: observation.versions})
    images = release.images_for(platform, device.kind, observation.hardware)
    if not allow.mixed:
        _refuse_if_left_mixed(session, device, observation, images)
    return DeviceRepair(device, observation, changes[device.name], images, label)


def plan_repairs(
    session: Session,
    devices: Sequence[Device],
    snapshot: Snapshot,
    home: Home,
    power_on: bool = False,
) -> list[Repair]:
    """Plan the repair of these devices, as one rollout for each mode and set of bundles."""
    by_pod: dict[str, list[Device]] = defaultdict(list)
    for device in devices:
        by_pod[device.pod].append(device)
    alike: dict[tuple[Mode, str, tuple[str, ...]], list[str]] = defaultdict(list)
    for name, switch in switches_to_verify(session, by_pod).items():
        if not switch.issubset(device.name for device in by_pod[name]):
            raise Conflict(
                f"{name} can't run jobs until its switch {some(sorted(switch))} is verified. "
                "Repair that first, or name it too."
            )
    for name, own in sorted(by_pod.items()):
        pod = session.get_one(PodRow, name)
        mode = _mode_for(session, pod, own, snapshot)
        alike[mode, _bundle_of(session, pod), tuple(intended_layers(session, pod))].append(name)

    site_policy, planned = home.policy, []
    for (mode, bundle, layers), pods in alike.items():
        policy = site_policy.without_a_canary(
            power_on_if_found_off=power_on or site_policy.power_on_if_found_off,
            stage_while_running=False,
        )
        request = plans.gather(session, bundle, policy, pods, snapshot, home, Purpose.FIX, layers)
        repaired, alone = [device for pod in pods for device in by_pod[pod]], mode is Mode.REPAIR
        request.mode = mode
        request.checks = plans.checks_in_force(
            home.site, repaired if alone else devices_of(session, pods), False, alone
        )
        if alone:
            request.unfit = {}
        plan, _ = make_plan(plans.new_plan_id(), request)
        plan.repairs = " ".join(device.name for device in repaired)
        plan.devices = {pod: [device.name for device in by_pod[pod]] for pod in pods}
        planned.append(Repair(plan, policy))
    return planned


def _mode_for(session: Session, pod: PodRow, devices: list[Device], snapshot: Snapshot) -> Mode:
    """Return whether these devices are repaired while the rest of their pod trains.

    Compute trays are, once any job that can't be moved has left them. The whole pod goes out for
    any other device, if it is quarantined, or to move a job off the trays.
    """
    if pod.quarantined_by or any(device.kind is not Kind.COMPUTE for device in devices):
        return Mode.OUTAGE
    drained = {node for node, hold in holds_on(session, pod.name).items() if hold.drained}
    nodes = {device.node or "" for device in devices}
    if not jobs_that_may_be_on(snapshot, pod.name, nodes, drained):
        return Mode.REPAIR
    every_node = {device.node for device in devices_of(session, [pod.name])}
    fixed = (replica for job in snapshot.jobs if not job.movable for replica in job.replicas)
    is_fixed = any(pod.name in r.pods or every_node.intersection(r.nodes or ()) for r in fixed)
    return Mode.REPAIR if is_fixed else Mode.OUTAGE


def start_repair(
    session: Session,
    repair: Repair,
    checked: Sequence[DeviceRepair],
    clock: Clock,
    operator: Operator,
) -> RolloutRecord:
    """Record the hardware that was found, start the repair, and record holds on its nodes."""
    own = [c for c in checked if c.device.name in repair.plan.devices.get(c.device.pod, ())]
    refuse_if_being_repaired(session, [each.device.name for each in own])
    for each in own:
        refuse_if_claimed(session, each.device.pod)
        if each.observation.hardware.serial != each.device.serial:
            forget_hardware(session, session.get_one(DeviceRow, each.device.name), operator.name)
    record_observations(session, [each.observation for each in own])
    lifecycle.store_and_start(session, repair.plan, repair.policy, clock, operator)
    rollout = RolloutRecord(session, repair.plan.id)
    for each in own:
        device = each.device
        rollout.pod(device.pod).goal = intended_layers(session, session.get_one(PodRow, device.pod))
        operator.record(session, "repair --take-over" if each.takes_over else "repair", device.name)
        if device.node:
            record_holds(rollout, device.pod, [device.node], HoldPurpose.UNHEALTHY)
            # Someone else's hold stays until the tray is verified, so it is never free earlier.
            if each.takes_over:
                session.get_one(HoldRow, device.node).label = each.takes_over
    return rollout


def _bundle_of(session: Session, pod: PodRow) -> str:
    """Return the bundle to restore: the baseline, or the one that a quarantined pod was getting."""
    if pod.quarantined_by:
        return session.get_one(RolloutRow, pod.quarantined_by).bundle
    if not pod.layers:
        raise Conflict(
            f"{pod.name} has no baseline yet. Add the bundle that it runs and scan it, or roll "
            "one out to it."
        )
    return pod.baseline if pod.baseline in pod.layers and pod.baseline else pod.layers[-1]


def intended_layers(session: Session, pod: PodRow) -> list[str]:
    """Return the layers of bundles that the pod should run after a repair."""
    bundle = _bundle_of(session, pod)
    if pod.quarantined_by and (
        goal := RolloutRecord(session, pod.quarantined_by).pod(pod.name).goal
    ):
        return goal
    if bundle in pod.layers:
        return pod.layers
    platform = stored_platforms(session)[pod.platform]
    return catalogue(session).layers_after(bundle, pod.layers, platform)


def _refuse_if_left_mixed(
    session: Session, device: Device, observation: Observation, images: list[Image]
) -> None:
    """Raise Conflict if the repair would leave the device on other versions than its peers.

    That can happen because the baseline may have no image for some of the device's components.
    """
    peers = select(ComponentRow.name, ComponentRow.version).join(DeviceRow)
    peers = peers.where(
        DeviceRow.pod == device.pod, DeviceRow.kind == device.kind, DeviceRow.name != device.name
    )
    theirs: dict[str, list[str]] = defaultdict(list)
    for name, version in session.execute(peers.distinct()):
        theirs[name] += [version] if version else []
    mismatched = [
        f"{name} {version} beside {theirs[name][0]}"
        for name, version in observation.versions.items()
        if version and theirs[name] and not is_one_of(version, theirs[name])
        if not any(observation.is_covered(name, image) for image in images)
    ]
    if mismatched:
        raise Conflict(
            f"{device.pod}'s baseline has no image for all of {device.name}, which would run "
            f"{some(mismatched, 2)}. Roll out a bundle that covers it, or pass --allow-mixed."
        )


def _label_to_take_over(
    session: Session, device: Device, snapshot: Snapshot, take_over: bool
) -> str | None:
    """Return the label of someone else's hold on the device. Raise Conflict unless `take_over`."""
    label = snapshot.holds.get(device.node or "")
    ours = session.get(HoldRow, device.node or "")
    if label is None or (ours and ours.label == label):
        return None
    if not take_over:
        raise Conflict(
            f"{device.name} is held by {label}. Pass --take-over if they are done with it."
        )
    return label
