"""Gathering what a plan is made from, and storing it."""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.inventory.commands import Operator
from rollout.inventory.devices import all_firmware, devices_of, select_pods
from rollout.inventory.fleet import Fleet
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.tables import HoldRow, PlanRow
from rollout.model.bundle import Bundle
from rollout.model.device import Device
from rollout.model.errors import InputError, suggest
from rollout.model.jobs import Snapshot
from rollout.model.plan import Plan
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.model.states import HoldPurpose
from rollout.model.text import some
from rollout.planning.plan import Request


def new_plan_id() -> str:
    return f"{utc_now():%y%m%d}-{secrets.token_hex(3)}"


def gather(
    session: Session,
    bundle: Bundle,
    policy: Policy,
    selectors: Sequence[str],
    snapshot: Snapshot,
    profiles: dict[str, Platform],
) -> Request:
    fleet = Fleet(session, snapshot, stored_platforms(session) | profiles, rollout=None)
    if not fleet.pods:
        raise InputError("The inventory is empty. Run `rollout inventory import FILE` first.")
    platforms = bundle.platforms
    selected = [p for p in select_pods(session, selectors) if fleet.pods[p].pool[1] in platforms]
    if not selected:
        raise InputError(
            f"{bundle.name} has images for {some(sorted(platforms))}, and no selected pod is one "
            "of those. Change --select or the bundle."
        )
    for name in policy.canary.pods:
        if name not in selected:
            raise InputError(
                f"The policy's canary.pods: {name!r} is not selected. {suggest(name, selected)}"
            )

    members: dict[str, list[Device]] = defaultdict(list)
    for device in devices_of(session, selected):
        members[device.pod].append(device)
    firmware = all_firmware(session)
    unsound = select(HoldRow.pod).where(HoldRow.purpose == HoldPurpose.UNSOUND)
    unverified = set(session.scalars(unsound))
    unfit = {}
    for name, devices in members.items():
        pod = fleet.pods[name]
        platform = fleet.platforms[pod.pool[1]]
        on_target = _on_target(bundle, platform, devices, firmware)
        pod.upgraded = on_target and name not in unverified and not pod.quarantined
        if reason := _unfit(platform, devices):
            unfit[name] = reason
    return Request(bundle, policy, fleet.platforms, fleet.pods, fleet.jobs, selected, unfit)


def _on_target(
    bundle: Bundle,
    platform: Platform,
    devices: list[Device],
    firmware: Mapping[str, Mapping[str, str | None]],
) -> bool:
    """A device that was never scanned has no versions, and so needs everything."""
    images = {kind: bundle.images_for(platform, kind) for kind in Kind}
    return not any(
        image.off_target(firmware.get(device.name, {}))
        for device in devices
        for image in images[device.kind]
    )


def _unfit(platform: Platform, devices: list[Device]) -> str | None:
    for kind in (Kind.COMPUTE, Kind.SWITCH):
        listed = [device for device in devices if device.kind is kind]
        if len(listed) != platform.trays(kind):
            return f"it has {len(listed)} {kind} trays, and its profile says {platform.trays(kind)}"
        excluded = [device.name for device in listed if device.excluded is not None]
        least = platform.least_good_trays if kind is Kind.COMPUTE else len(listed)
        if len(listed) - len(excluded) < least:
            return f"it can't do without the excluded {some(excluded)} (`inventory exclude --lift`)"
    return None


def store_plan(session: Session, plan: Plan, policy: Policy, operator: Operator) -> None:
    session.add(
        PlanRow(
            id=plan.id,
            bundle=plan.bundle,
            policy=policy.model_dump(mode="json"),
            document=plan.model_dump(mode="json"),
            created_at=utc_now(),
            created_by=operator.name,
        )
    )
    operator.did(session, "plan", plan.id)


def find_plan(session: Session, plan_id: str) -> Plan:
    row = session.get(PlanRow, plan_id)
    if row is None:
        ids = list(session.scalars(select(PlanRow.id)))
        hint = suggest(plan_id, ids) if ids else "Make one with `rollout plan BUNDLE`."
        raise InputError(f"No plan has the id {plan_id!r}. {hint}")
    return Plan.model_validate(row.document)
