"""Plan and start a repair, which is a rollout that forces a pod's own baseline onto one device."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.plans import plans
from rollout.control.state.holds import holds_on, record_holds
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.tables import ComponentRow, DeviceRow, HoldRow, PodRow, RolloutRow
from rollout.files.home import Home
from rollout.inventory.bans import refuse_if_banned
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
from rollout.model.platform import Kind
from rollout.model.policy import Policy
from rollout.model.states import HoldPurpose, Mode, Purpose
from rollout.model.text import some
from rollout.planning.plan import make_plan


@dataclass(frozen=True)
class Allowances:
    """These are the refusals that the operator has overridden for one repair."""

    take_over: bool
    power_on: bool
    mixed: bool


@dataclass(frozen=True)
class Repair:
    """This holds a repair that has been planned but not started."""

    device: Device
    observation: Observation  # of the hardware that is in its slot now
    changes: dict[str, list[str]]
    images: list[Image]
    takes_over: str | None  # someone else's label
    policy: Policy
    plan: Plan


def device_to_repair(session: Session, name: str) -> tuple[Device, str]:
    """Return the device and its platform's name. Raise Conflict if it can't be repaired now."""
    pod = session.get_one(PodRow, find_device(session, name).pod)
    device = next(device for device in devices_of(session, [pod.name]) if device.name == name)
    if device.excluded is not None:
        fix = "replace" if device.excluded == EMPTY_SLOT else "exclude --lift"
        raise Conflict(f"{name} is excluded. Run `rollout inventory {fix}` on it first.")
    refuse_if_claimed(session, pod.name)
    _bundle_of(session, pod)
    return device, pod.platform


def plan_repair(
    session: Session,
    device: Device,
    observation: Observation,
    snapshot: Snapshot,
    home: Home,
    allow: Allowances,
) -> Repair:
    """Plan a repair from what was just read from the device.

    A compute tray is repaired alone, unless its pod is quarantined. Any other repair takes the
    whole pod out of service.
    """
    serial = observation.hardware.serial
    same_serial = select(DeviceRow.name).where(
        DeviceRow.serial == serial, DeviceRow.name != device.name
    )
    if serial != device.serial and (other := session.scalar(same_serial)):
        raise Conflict(
            f"The device at {device.bmc} has the serial number of {other}. Correct the addresses; "
            f"or if it was moved, import {other}'s new serial number first."
        )
    pod = session.get_one(PodRow, device.pod)
    alone = device.kind is Kind.COMPUTE and pod.quarantined_by is None
    label = _label_to_take_over(session, device, snapshot, allow.take_over)
    if alone:
        _refuse_if_busy(session, device, snapshot)

    policy = Policy.model_validate({"waves": ["100%"], "power_on_if_found_off": allow.power_on})
    bundle = _bundle_of(session, pod)
    layers = intended_layers(session, pod)
    refuse_if_banned(session, layers)
    request = plans.gather(session, bundle, policy, [pod.name], snapshot, home, Purpose.FIX, layers)
    request.mode = Mode.REPAIR if alone else Mode.OUTAGE
    request.checks = plans.checks_in_force(
        home.site, [device] if alone else devices_of(session, [pod.name]), False, alone
    )
    if alone:
        request.unfit = {}
    plan, _ = make_plan(plans.new_plan_id(), request)
    plan.repairs, plan.devices = device.name, {pod.name: [device.name]}
    found = replace(device, **asdict(observation.hardware), discovery=observation.discovery)
    platform = request.platforms[pod.platform]
    changes = differences(request.release, platform, [found], {device.name: observation.versions})
    images = request.release.images_for(platform, device.kind, observation.hardware)
    if not allow.mixed:
        _refuse_if_left_mixed(session, device, observation, images)
    return Repair(device, observation, changes[device.name], images, label, policy, plan)


def start_repair(session: Session, repair: Repair, clock: Clock, operator: Operator) -> None:
    """Record the hardware that was found, start the repair, and record a hold on its node."""
    device = repair.device
    refuse_if_claimed(session, device.pod)
    if repair.observation.hardware.serial != device.serial:
        forget_hardware(session, session.get_one(DeviceRow, device.name), operator.name)
    record_observations(session, [repair.observation])
    lifecycle.store_and_start(session, repair.plan, repair.policy, clock, operator)
    goal = intended_layers(session, session.get_one(PodRow, device.pod))
    RolloutRecord(session, repair.plan.id).pod(device.pod).goal = goal
    operator.record(session, "repair --take-over" if repair.takes_over else "repair", device.name)
    if device.node:
        # Someone else's hold stays until the tray is verified, so that it is never free earlier.
        record_holds(
            RolloutRecord(session, repair.plan.id), device.pod, [device.node], HoldPurpose.UNHEALTHY
        )
        if repair.takes_over:
            session.get_one(HoldRow, device.node).label = repair.takes_over


def _bundle_of(session: Session, pod: PodRow) -> str:
    """Return the bundle to restore: the baseline, or the one that a quarantined pod was getting."""
    if pod.quarantined_by:
        return session.get_one(RolloutRow, pod.quarantined_by).bundle
    if not pod.layers:
        raise Conflict(f"{pod.name} has no baseline yet. Roll a bundle out to it first.")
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


def _refuse_if_busy(session: Session, device: Device, snapshot: Snapshot) -> None:
    drained = {node for node, hold in holds_on(session, device.pod).items() if hold.drained}
    if jobs := jobs_that_may_be_on(snapshot, device.pod, {device.node or ""}, drained):
        raise Conflict(f"{jobs[0]} may be running on {device.name}. Drain that node first.")
