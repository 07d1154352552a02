"""Plan and start the ordinary rollouts and repairs that close the fleet's gaps to its targets."""

from dataclasses import dataclass, field

from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.operations.repairs import DeviceRepair, Repair, plan_repairs, start_repair
from rollout.control.plans import plans
from rollout.control.plans.gaps import Gaps, being_upgraded
from rollout.control.plans.site_policy import policy_for
from rollout.control.plans.switch_gaps import switches_being_upgraded
from rollout.control.plans.switches import SwitchChoice
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.files.home import Home
from rollout.files.images import ImageStore
from rollout.inventory.platforms import store_platforms
from rollout.model.documents.directives import Convergence, ConvergeStep
from rollout.model.errors import InputError
from rollout.model.jobs import Snapshot
from rollout.model.plan import Plan
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.text import count, some
from rollout.planning.plan import make_plan

NOTHING_STARTED = "nothing was started"


@dataclass
class ConvergeWork:
    """This holds the rollouts and repairs that have been planned but not started."""

    found: Convergence
    checked: list[DeviceRepair]
    platforms: dict[str, Platform]
    live: set[str]  # the rollouts that were live when it was planned
    upgrades: list[tuple[Plan, Policy]] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)

    def summary(self) -> Convergence:
        found = self.found.model_copy(deep=True)
        found.rollouts = [_step(plan) for plan, _ in self.upgrades]
        found.repairs = [_step(repair.plan) for repair in self.repairs]
        return found


def _step(plan: Plan, is_started: bool = False) -> ConvergeStep:
    return ConvergeStep(
        id=plan.id if is_started else None,
        bundle=plan.bundle,
        pods=sorted(pod for wave in plan.waves for pod in wave.pods),
        switches=sorted(plan.ethernet.switches) if plan.ethernet else [],
        devices=[name for names in plan.devices.values() for name in names],
        hours_p50=plan.forecast.hours_p50,
        lost_gpu_hours=plan.forecast.lost_gpu_hours,
    )


def plan_steps(
    session: Session,
    gaps: Gaps,
    checked: list[DeviceRepair],
    snapshot: Snapshot,
    home: Home,
    policy: Policy | None,
) -> ConvergeWork:
    """Plan one rollout for each bundle that pods lack, and the repairs."""
    work = ConvergeWork(gaps.found, checked, home.platforms, gaps.live)
    site_policy, left = home.policy, gaps.found.needs_a_person
    for bundle in dict.fromkeys([*gaps.to_upgrade, *gaps.switches]):
        pods, switches = gaps.to_upgrade.get(bundle, []), gaps.switches.get(bundle, [])
        try:
            own = policy_for(policy, site_policy, pods)
            own.canary.pods = [pod for pod in own.canary.pods if pod in pods]
            choice = SwitchChoice(dict.fromkeys(switches, bundle))
            request = plans.gather(session, bundle, own, pods, snapshot, home, switches=choice)
            for image in request.release.images:
                ImageStore(home.images).path_of(image)
        except InputError as error:
            left |= dict.fromkeys([*pods, *switches], str(error))
            continue
        # These would only be blocked, and would make every run end as `partial`.
        left |= {pod: why for pod, why in request.unfit.items() if pod in pods}
        request.selected = [pod for pod in request.selected if pod not in request.unfit]
        if ethernet := request.ethernet:
            left |= {each.switch: each.reason for each in ethernet.blocked}
            ethernet.blocked = []
        if request.pods_to_upgrade or (ethernet and ethernet.spines):
            plan, _ = make_plan(plans.new_plan_id(), request)
            if why := _why_not_started(plan):
                left |= dict.fromkeys([*request.selected, *_step(plan).switches], why)
            else:
                work.upgrades.append((plan, request.policy))
    for repair in plan_repairs(session, [each.device for each in checked], snapshot, home):
        if why := _why_not_started(repair.plan):
            left |= {name: why for names in repair.plan.devices.values() for name in names}
        else:
            work.repairs.append(repair)
    return work


def _why_not_started(plan: Plan) -> str | None:
    """Return why a plan needs a flag that only a person may give, or can't do anything."""
    if plan.over_budget:
        return (
            f"{plan.bundle} is forecast at a pod P90 of {plan.forecast.pod_p90_minutes:g} min, "
            f"over the budget of {plan.budget_minutes:g}. Raise budget.p90 in the policy"
        )
    if plan.blocked and not plan.waves:
        return plan.blocked[0].reason
    if (ethernet := plan.ethernet) and len(ethernet.blocked) == len(ethernet.switches) > 0:
        has_trays = plan.pods > len(ethernet.pods_only_for_leaves)
        return None if has_trays else ethernet.blocked[0].reason
    return None if plan.repairs else plan.downgrade


def start_steps(
    session: Session, work: ConvergeWork, clock: Clock, operator: Operator
) -> Convergence:
    """Start the planned work, except what another run or an operator has begun meanwhile."""
    found = work.found.model_copy(deep=True)
    upgrading, switching = being_upgraded(session), switches_being_upgraded(session)
    store_platforms(session, work.platforms)
    for plan, policy in work.upgrades:
        pods = _step(plan).pods
        rivals = {row.id for pod in pods for row in upgrading.get(pod, ())} - work.live
        rivals |= {switching[name] for name in _step(plan).switches if name in switching}
        found.under_way += sorted(rivals)
        try:
            if not rivals:
                with session.begin_nested():
                    lifecycle.store_and_start(session, plan, policy, clock, operator)
                found.rollouts.append(_step(plan, is_started=True))
        except InputError as error:
            found.waiting |= dict.fromkeys(pods, str(error))
    for repair in work.repairs:
        try:
            with session.begin_nested():
                start_repair(session, repair, work.checked, clock, operator)
            found.repairs.append(_step(repair.plan, is_started=True))
        except InputError as error:
            found.waiting |= dict.fromkeys(_step(repair.plan).devices, str(error))
    for rollout_id in found.started:
        RolloutRecord(session, rollout_id).row.converges = True
        operator.record(session, "converge", rollout_id)
    return found


def outcome_of(found: Convergence) -> str:
    """Describe a run in one line, for its schedule's listing."""
    parts = [f"started {some(found.started)}" if found.started else NOTHING_STARTED]
    parts.append(f"{count(found.on_target, 'pod')} on target")
    if found.under_way:
        parts.append(f"under way: {some(found.under_way)}")
    for heading, reasons in (("waiting", found.waiting), ("for a person", found.needs_a_person)):
        parts += [f"{heading}: {some(sorted(reasons))}"] if reasons else []
    return "; ".join(parts)
