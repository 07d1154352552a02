"""Gather what a plan is made from, and store the plan."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.plans.fleet import Fleet
from rollout.control.plans.past_durations import recorded_upgrades
from rollout.control.plans.planned_changes import PlannedChanges
from rollout.control.plans.reliability import recent_gpu_hours_between
from rollout.control.plans.restrictions import apply_restrictions
from rollout.control.plans.rollback_targets import Goals
from rollout.control.plans.scan_findings import ScanFindings
from rollout.control.plans.switches import SwitchChoice, SwitchPlanner
from rollout.db.command_log import Operator
from rollout.db.tables import OUT_FOR_REPAIR, HoldRow, PlanRow, PodRow
from rollout.files.home import Home
from rollout.files.images import ImageStore
from rollout.files.site import Site
from rollout.inventory.bans import refuse_if_banned
from rollout.inventory.devices import devices_of
from rollout.inventory.missing_images import Needs
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import EMPTY_SLOT, Device, Source
from rollout.model.errors import Conflict, Invalid, NotFound, suggest
from rollout.model.ethernet import SWITCH_PLATFORMS
from rollout.model.jobs import Snapshot, is_our_label
from rollout.model.plan import Plan, PlanBasis
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.model.release import Release
from rollout.model.states import HoldPurpose, Mode, Purpose
from rollout.model.text import count, some
from rollout.planning.forecast.request import Request, Scenario


def new_plan_id() -> str:
    return f"{utc_now():%y%m%d}-{secrets.token_hex(3)}"


def gather(
    session: Session,
    bundle: str,
    policy: Policy,
    selected: Sequence[str],
    snapshot: Snapshot,
    home: Home,
    purpose: Purpose = Purpose.UPGRADE,
    layers_wanted: Sequence[str] = (),
    only: Collection[str] | None = None,
    switches: SwitchChoice | None = None,
) -> Request:
    """Collect everything that `make_plan` needs in order to plan a rollout to the selected pods.

    If `layers_wanted` is given, every selected pod is assumed to need all of those layers.
    If `only` is given, no other device is upgraded. The pods of any leaves among the `switches`
    go out for them, whether or not they are selected.
    """
    fleet = Fleet(session, snapshot, stored_platforms(session) | home.platforms, rollout=None)
    switches = switches or SwitchChoice()
    if not (fleet.pods or switches.bundles):
        raise Conflict("The inventory is empty. Run `rollout inventory import FILE` first.")
    store = ImageStore(home.images)
    ethernet = SwitchPlanner(session, switches, home.site, purpose)
    with_leaves = ethernet.pods
    needs = Needs(session, store, sorted({*selected, *with_leaves}))
    known = needs.known
    release = known.release(layers_wanted or [bundle])
    platforms = {name for each in release.bundles for name in each.platforms}
    selected = [p for p in selected if p in fleet.pods and fleet.pods[p].pool[1] in platforms]
    if not (selected or switches.bundles):
        what = "pod or switch" if platforms & set(SWITCH_PLATFORMS) else "pod"
        raise Invalid(
            f"{bundle} has images for {some(sorted(platforms))}, and no selected {what} is one "
            "of those. Change --select or the bundle."
        )
    only, no_trays = only if selected else None, with_leaves - set(selected)
    selected = [*selected, *sorted(no_trays)]
    for name in policy.canary.pods:
        if name not in selected:
            raise Invalid(
                f"The policy's canary.pods: {name!r} is not selected. {suggest(name, selected)}"
            )

    is_live = release.keeps_power and policy.reset_controllers_while_running and not with_leaves
    if only is not None and not is_live:
        raise Invalid(
            f"--select device=…: {bundle} would take its pod out of service, and leave it mixed. "
            "Only a fix can go to single devices, with reset_controllers_while_running in the "
            "policy. Select whole pods, or bring a device to its pod's firmware with `repair`."
        )
    request = Request(
        bundle, release, policy, fleet.platforms, fleet.pods, fleet.jobs, list(selected), {}
    )
    request.mode = Mode.LIVE if is_live else Mode.OUTAGE
    request.purpose = purpose
    scheduler = home.site.scheduler
    request.basis = PlanBasis(
        scheduler=scheduler.model_dump(mode="json") if scheduler else None,
        profiles={p: fleet.platforms[p] for p in {fleet.pods[name].pool[1] for name in selected}},
    )
    request.now = utc_now().timestamp()
    every_image = (image for each in known.bundles.values() for image in each.images)
    request.image_sizes = store.sizes(every_image)
    request.recorded = recorded_upgrades(session, fleet.platforms, home.clock)
    devices = devices_of(session, selected)
    members: dict[str, list[Device]] = defaultdict(list)
    for device in devices:
        members[device.pod].append(device)
    layers = dict(session.execute(select(PodRow.name, PodRow.layers)).all())
    unhealthy = select(HoldRow.pod).where(HoldRow.purpose == HoldPurpose.UNHEALTHY)
    unverified = set() if release.keeps_power else set(session.scalars(unhealthy))
    wanted_on = cache(lambda below: release if layers_wanted else known.wanted(bundle, below))
    # Nobody is there to allow a schedule's canary wave to downgrade.
    may_downgrade = purpose is not Purpose.TRIAL
    findings = ScanFindings(needs, request.image_sizes, bool(home.site.image_url), may_downgrade)
    chosen: dict[str, tuple[Release, Platform, list[Device]]] = {}
    for name, every in members.items():
        pod = fleet.pods[name]
        own = [device for device in every if only is None or device.name in only]
        if len(own) < len(every):
            request.devices[name] = [device.name for device in own]
        platform = fleet.platforms[pod.pool[1]]
        wanted = Release([]) if name in no_trays else wanted_on(tuple(layers[name]))
        chosen[name] = wanted, platform, own
        request.stones |= {stone: known.release([stone]) for stone in known.stones(wanted)}
        paths = [path for path, _ in needs.paths(wanted, platform, own)]
        lacking = any(path.needed for path in paths)
        last = {(path.start.kind, image.key) for path in paths for image in path.steps[-1]}
        request.needed[platform.name] = last.union(request.needed.get(platform.name, ()))
        pod.upgraded = not lacking and name not in unverified and not pod.quarantined
        if name in with_leaves:
            no_trays.update([name] if pod.upgraded and not layers_wanted else [])
            pod.upgraded = False
        if reason := _why_unfit(platform, every) or _why_unreachable(
            known.with_stones(wanted), platform, own, home.site
        ):
            request.unfit[name] = reason
        elif lacking:
            findings.add_pod(name, wanted, platform, own)
        racks = Counter(device.rack for device in own if device.kind is Kind.POWER)
        most = request.shelves_in_a_rack.get(platform.name, 0)
        request.shelves_in_a_rack[platform.name] = max([most, *racks.values()])
        if not racks and wanted.images_for(platform, Kind.POWER):
            request.warnings = [
                "Some pods have no power shelves in the inventory, so none is updated."
            ]
    request.checks = checks_in_force(home.site, devices, release.keeps_power)
    request.unchecked, request.variants = list(findings.unchecked), dict(findings.variants)
    if layers_wanted:
        request.needed, request.recorded = {}, {}
        for name in selected:
            fleet.pods[name].upgraded = False
    if purpose is Purpose.ROLLBACK or not layers_wanted:  # the rest keep a pod on what it runs
        apply_restrictions(session, request)
    if purpose.judges_its_bundle:
        refuse_if_banned(session, [bundle])
        # A rollback or a repair is never held up by an old scan. Its own check decides.
        request.unfit |= findings.blocked
        request.warnings += findings.warnings()
        if findings.expects_what_is_absent and purpose is Purpose.UPGRADE:
            request.policy = policy.with_one_pod_first(len(request.pods_to_upgrade))
        out_for_repair = select(PodRow.name, PodRow.handed_off).where(OUT_FOR_REPAIR)
        request.unfit |= {n: f"it was {why}" for n, why in session.execute(out_for_repair)}
    ethernet.add_to(request, no_trays)
    if purpose.judges_its_bundle:
        goals = Goals(session, bundle, store=store)
        goals.find_switches({name: row.version for name, row in ethernet.to_do.items()})
        planned = {
            name: members[name]
            for name in request.pods_to_upgrade
            if name not in request.unfit and name not in no_trays
        }
        by_scan = goals.match_by_scan(needs, planned)
        request.rollback_targets = goals.find(planned, by_scan).summary(by_scan)
        if recorded := recent_gpu_hours_between(session, home.clock):
            request.mtbi, request.mtbi_source = recorded, "recorded"
    if not layers_wanted or purpose is Purpose.ROLLBACK:
        theirs = {node for node, label in snapshot.holds.items() if not is_our_label(label)}
        _describe_changes(request, PlannedChanges(needs, bundle, theirs), chosen)
        request.changes += ethernet.changes
    if request.policy.approve_after:
        approvals = Scenario(request).approvals()
        request.policy = request.policy.model_copy(update={"approve_after": approvals})
    return request


def _describe_changes(
    request: Request,
    planned: PlannedChanges,
    chosen: dict[str, tuple[Release, Platform, list[Device]]],
) -> None:
    """Fill in the changes to the pods that are not blocked."""
    for name, (wanted, platform, devices) in chosen.items():
        if name not in request.unfit:
            planned.add_pod(name, wanted, platform, devices)
    request.changes, request.paths = planned.changes, planned.paths
    request.warnings += planned.warnings()
    if request.purpose is Purpose.UPGRADE:
        request.downgrade = planned.downgrade


def _why_unfit(platform: Platform, devices: list[Device]) -> str | None:
    """Return why the pod has the wrong trays in the inventory to be upgraded, or None."""
    for kind in (Kind.COMPUTE, Kind.SWITCH):
        listed = [device for device in devices if device.kind is kind]
        if len(listed) != platform.trays(kind):
            return f"it has {len(listed)} {kind} trays, and its profile says {platform.trays(kind)}"
        excluded = [device.name for device in listed if device.excluded is not None]
        least = platform.least_good_trays if kind is Kind.COMPUTE else len(listed)
        if len(listed) - len(excluded) < least:
            is_empty = any(device.excluded == EMPTY_SLOT for device in listed)
            fix = "replace" if is_empty else "exclude --lift"
            return f"it can't do without the excluded {some(excluded)} (`inventory {fix}`)"
    return None


def _why_unreachable(
    releases: list[Release], platform: Platform, devices: list[Device], site: Site
) -> str | None:
    """Return the address or setting that one of the images needs and lacks, or None."""
    for kind, section in ((Kind.SWITCH, "nvos"), (Kind.COMPUTE, "ssh")):
        for image in (i for release in releases for i in release.images_for(platform, kind)):
            if image.sources == {Source.REDFISH}:
                continue
            lacking = [device.name for device in devices if device.kind is kind and not device.os]
            if lacking or section not in site.services:
                needs = (
                    f"an `os` address for {some(lacking, 2)}"
                    if lacking
                    else f"`{section}` in site.yaml"
                )
                return f"{image.file} needs {needs}"
    return None


def checks_in_force(
    site: Site, devices: Sequence[Device], keeps_power: bool, one_tray: bool = False
) -> list[str]:
    """Describe the checks that will run before a pod is released, and those that won't."""
    checks = ["every expected version; device health, GPU count and NVLink ports, over Redfish"]
    for kind, section, what in (
        (Kind.COMPUTE, "ssh", "each GPU's fabric state and cluster UUID"),
        (Kind.SWITCH, "nvos", "the switches' fabric manager"),
    ):
        own = [device for device in devices if device.kind is kind]
        reachable = sum(device.os is not None for device in own)
        if own and not reachable:
            checks.append(f"not {what}: the inventory has no `os` addresses")
        elif own and section not in site.services:
            checks.append(f"not {what}: site.yaml has no `{section}`")
        elif own:
            checks.append(f"{what}, on {reachable:,} of {count(len(own), 'tray')}")
    commands = [
        f"the health command {name}, for each {command.per}"
        for name, command in site.health.items()
        if command.per == "tray" or not one_tray
    ]
    hooks = ("before_power_on", "after_boot") if one_tray else dict(site.hooks)
    commands += [f"the hook {name}" for name in hooks if getattr(site.hooks, name)]
    if keeps_power and commands:
        return [*checks, "no hooks or health commands, since no host is restarted"]
    return checks + commands


def store_plan(session: Session, plan: Plan, policy: Policy, operator: Operator) -> None:
    session.add(
        PlanRow(
            id=plan.id,
            bundle=plan.bundle,
            policy=policy.model_dump(mode="json"),
            document=plan.model_dump(mode="json"),
            draw=plan.draw and plan.draw.model_dump(mode="json"),
            basis=plan.basis.model_dump(mode="json") if plan.basis else None,
            created_at=utc_now(),
            created_by=operator.name,
        )
    )
    operator.record(session, "plan", plan.id)


def find_plan(session: Session, plan_id: str) -> Plan:
    row = session.get(PlanRow, plan_id)
    if row is None:
        ids = list(session.scalars(select(PlanRow.id)))
        hint = suggest(plan_id, ids) if ids else "Make one with `rollout plan BUNDLE`."
        raise NotFound(f"No plan has the id {plan_id!r}. {hint}")
    return Plan.model_validate(row.document)
