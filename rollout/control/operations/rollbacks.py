"""Undo a rollout. It finishes its work in flight, then the earlier bundle is forced back on."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from rollout.control.operations import lifecycle
from rollout.control.plans import plans
from rollout.control.plans.rollback_targets import Goals
from rollout.control.plans.switches import SwitchChoice
from rollout.control.state import binding, transitions
from rollout.control.state.rollout import RolloutRecord, in_charge, live_rollouts, rollbacks_of
from rollout.control.state.switches import switches_of
from rollout.db.command_log import Operator
from rollout.db.tables import (
    OUT_FOR_REPAIR,
    SWITCH_IN_USE,
    BaselineChangeRow,
    ClaimRow,
    EventRow,
    HoldRow,
    MoveRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
    RolloutSwitchRow,
    SwitchChangeRow,
    SwitchRow,
)
from rollout.files.home import Home
from rollout.files.images import ImageStore
from rollout.inventory.bans import ban
from rollout.inventory.bundles import bundle_row, catalogue, find_bundle
from rollout.inventory.switches import switch_rows
from rollout.model.errors import Conflict, Invalid
from rollout.model.ethernet import is_version_of, switch_image
from rollout.model.jobs import Snapshot
from rollout.model.plan import Plan
from rollout.model.policy import Policy
from rollout.model.states import BundleStatus, Mode, PodStep, Purpose
from rollout.planning.plan import make_plan

# A rollback's budget is at least twice its forecast, because nothing can be staged and each device
# may first have to finish its background copy.
_BUDGET_OVER_FORECAST = 2.0


@dataclass(frozen=True)
class Rollback:
    """This holds a rollback that has been planned but not started."""

    undoes: str
    plan: Plan
    policy: Policy
    goals: dict[str, list[str]]
    quarantined: list[str]


def _related_ids(rollout: RolloutRecord) -> set[str]:
    """Return the ids of the rollout, its rollbacks and its single-pod retries."""
    related = (RolloutRow.undoes == rollout.id) | (RolloutRow.retry_in == rollout.id)
    return {rollout.id, *rollout.session.scalars(select(RolloutRow.id).where(related))}


def pods_to_undo(rollout: RolloutRecord) -> list[str]:
    """Return the pods that the rollout has changed or is changing.

    Pods that have since moved to another bundle, or are out for repair, are left out.
    """
    related_ids, session = _related_ids(rollout), rollout.session
    outs = select(EventRow.details).where(
        EventRow.rollout.in_(related_ids), EventRow.name.in_(("pod_out", "pod_patching"))
    )
    touched = {details["pod"] for details in session.scalars(outs)}
    results = select(RolloutPodRow.pod).where(RolloutPodRow.rollout.in_(related_ids))
    touched &= set(session.scalars(results.where(RolloutPodRow.only_for_leaves.is_not(True))))
    in_flight = set(session.scalars(select(ClaimRow.pod).where(ClaimRow.rollout.in_(related_ids))))
    # A fix for single devices is in no pod's layers.
    undone = select(RolloutPodRow.pod).join(RolloutRow).where(RolloutRow.undoes == rollout.id)
    partly = {pod.pod for pod in rollout.pods() if pod.devices}
    partly -= set(session.scalars(undone.where(RolloutPodRow.step == PodStep.UPGRADED)))
    query = select(PodRow.name, PodRow.layers, PodRow.quarantined_by).where(~OUT_FOR_REPAIR)
    return [
        name
        for name, layers, quarantined_by in session.execute(query.order_by(PodRow.name))
        if name in touched
        and (
            rollout.row.bundle in layers
            or quarantined_by in related_ids
            or name in in_flight | partly
        )
    ]


def switches_to_undo(rollout: RolloutRecord) -> dict[str, str | None]:
    """Return the Ethernet switches that the rollout has restarted, with their earlier versions.

    Those that have since been verified on another bundle are left out.
    """
    if rollout.row.spine_waves is None:
        return {}
    result, related_ids = RolloutSwitchRow, _related_ids(rollout)
    has_it = (SwitchRow.baseline == rollout.row.bundle) | SwitchRow.failure.is_not(None)
    query = select(result.switch, result.previous).join(SwitchRow).where(SWITCH_IN_USE, has_it)
    query = query.where(result.rollout.in_(related_ids), result.bundle == rollout.row.bundle)
    query = query.where(result.out_at.is_not(None)).order_by(result.out_at.desc())
    return dict(rollout.session.execute(query).all())


def still_on(session: Session, bundle: str) -> list[str]:
    """Return the pods and switches that run any of the bundle, whichever rollout installed it."""
    theirs = set(session.scalars(select(RolloutRow.id).filter_by(bundle=bundle)))
    pods = session.execute(select(PodRow.name, PodRow.layers, PodRow.quarantined_by))
    left = [name for name, layers, by in pods if bundle in layers or by in theirs]
    return sorted([*left, *session.scalars(select(SwitchRow.name).filter_by(baseline=bundle))])


def goals_for(rollout: RolloutRecord, to: str | None) -> Goals:
    """Return what each pod would be rolled back to. Raise InputError unless every pod can be."""
    if rollout.row.undoes:
        raise Conflict(f"{rollout.id} is a rollback itself. Did you mean {rollout.row.undoes}?")
    if rollout.row.repairs or rollout.row.mode is Mode.VERIFY:
        raise Conflict(f"{rollout.id} only put a pod back on its baseline, so it can't be undone.")
    if to and find_bundle(rollout.session, to).name == rollout.row.bundle:
        raise Invalid(f"--to {to}: that is the bundle to undo. Name the earlier one.")
    goals = Goals(rollout.session, rollout.row.bundle, to or rollout.row.rollback_to)
    goals.find(pods_to_undo(rollout), plans.find_plan(rollout.session, rollout.id).matched_by_scan)
    goals.find_switches(switches_to_undo(rollout))
    if goals.below_floor:
        raise Conflict(
            f"{rollout.id} can't be rolled back: {goals.why_not}. Name a later bundle with "
            "`rollout rollback --to BUNDLE`, or leave such devices out with `inventory exclude`."
        )
    if goals.why_not:
        other = "Or choose another bundle" if goals.ban else "Add a bundle of the earlier firmware"
        raise Conflict(
            f"{rollout.id} can't be rolled back: {goals.why_not}. {other}, and name it with "
            "`rollout rollback --to BUNDLE`."
        )
    return goals


def untried_on(rollout: RolloutRecord, to: str) -> list[str]:
    """Return the pods for which a rollback to this bundle would be an upgrade with no canary.

    A promoted bundle has had its canary, and the way back in a plan is approved with that plan.
    """
    session = rollout.session
    planned = plans.find_plan(session, rollout.id).rollback
    if bundle_row(session, to).status is BundleStatus.PROMOTED or (planned and planned.to == [to]):
        return []
    history = session.execute(select(BaselineChangeRow.pod, BaselineChangeRow.layers))
    had_it = {pod for pod, layers in history if to in layers}
    # A live rollout may change more pods before it turns back.
    pods = pods_to_undo(rollout) if rollout.row.state.ended else [p.pod for p in rollout.pods()]
    changes = select(SwitchChangeRow.switch, SwitchChangeRow.version)
    switches = switches_to_undo(rollout) if rollout.row.state.ended else switches_of(rollout)
    rows = switch_rows(
        session, [each if isinstance(each, str) else each.switch for each in switches]
    )
    release = catalogue(session).release([to])
    images = {row.name: image for row in rows if (image := switch_image(release, row.platform))}
    for name, version in session.execute(changes) if images else ():
        had_it.update([name] if name in images and is_version_of(images[name], version) else [])
    return sorted({*pods, *images} - had_it)


def ask_for_rollback(session: Session, rollout_id: str, to: str | None, operator: Operator) -> None:
    """Ban the rollout's bundle, and record the request to roll it back.

    A live rollout first finishes its work in flight. For a rollout that has ended, the caller must
    call `hand_over` next.
    """
    rollout = RolloutRecord(session, rollout_id)
    goals_for(rollout, to)
    rollout.row.rollback_to = to or rollout.row.rollback_to
    ban(session, rollout.row.bundle, operator.describe(f"{rollout.id} was rolled back"))
    operator.record(session, "rollback", rollout.id)
    if not rollout.row.state.ended:
        transitions.abort(
            rollout, operator.describe("rollback ordered"), operator.name, then_roll_back=True
        )
    else:
        rollout.row.reason = operator.describe("rollback ordered")


def plan_rollback(
    session: Session, rollout_id: str, to: str | None, snapshot: Snapshot, home: Home
) -> Rollback | None:
    """Plan the rollback, with quarantined pods first. Return None if no pod needs it."""
    rollout = RolloutRecord(session, rollout_id)
    goals = goals_for(rollout, to)
    if not (goals.of or goals.of_switches):
        return None
    quarantined_pods = set(
        session.scalars(select(PodRow.name).where(PodRow.quarantined_by.is_not(None)))
    )
    first = [pod for pod in goals.of if pod in quarantined_pods]
    policy = rollout.policy.without_a_canary(
        waves=[1, "100%"] if first else ["100%"],
        canary={"pods": first, "soak": "0s"},
        stage_while_running=False,
        reset_controllers_while_running=False,
    )
    bundles = map(catalogue(session).main_bundle, goals.of.values())
    bundle = (Counter(bundles) or Counter(goals.of_switches.values())).most_common(1)[0][0]
    layers = list(dict.fromkeys(name for goal in goals.of.values() for name in goal))
    request = plans.gather(
        *(session, bundle, policy, list(goals.of), snapshot, home, Purpose.ROLLBACK, layers),
        switches=SwitchChoice(goals.of_switches),
    )
    for image in catalogue(session).release([*layers, *{*goals.of_switches.values()}]).images:
        ImageStore(home.images).path_of(image)
    earlier = len(rollbacks_of(session, rollout_id))
    plan, _ = make_plan(f"{rollout.id}-rollback" + f"-{earlier + 1}" * bool(earlier), request)
    plan.budget_minutes = max(
        plan.budget_minutes, round(plan.forecast.pod_p90_minutes * _BUDGET_OVER_FORECAST)
    )
    policy.budget.p90 = plan.budget_minutes * 60
    first = [pod for pod in request.selected if pod in quarantined_pods]
    return Rollback(rollout.id, plan, policy, goals.of, first)


def hand_over(session: Session, rollback: Rollback, operator: Operator | None) -> None:
    """Start the rollback, and give it the original rollout's holds and stopped replicas.

    The rollback uses the same hold label, so that no node is free even for a moment in between.
    """
    old = RolloutRecord(session, rollback.undoes)
    is_cancelled = not (old.row.rolling_back or old.row.state.ended)
    if is_cancelled or lifecycle.is_started(session, rollback.plan.id):
        return
    operator = operator or Operator(old.row.started_by, old.abort_reason())
    related_ids = _related_ids(old) - {rollout.id for rollout in live_rollouts(session)} | {old.id}
    lifecycle.store_and_start(session, rollback.plan, rollback.policy, old.clock, operator)
    new = RolloutRecord(session, rollback.plan.id)
    new.row.undoes, new.row.holder, new.row.schedule = old.id, old.row.holder, old.row.schedule
    if not old.row.state.ended and (scheduler := binding.scheduler_of(old.row)):
        binding.bind_scheduler(new, scheduler)
    ours = SwitchRow.drained_by.in_(related_ids)
    session.execute(update(SwitchRow).where(ours).values(drained_by=new.id))
    for pod in new.pods():
        pod.goal, pod.excused = rollback.goals.get(pod.pod, []), pod.pod in rollback.quarantined
    session.execute(update(HoldRow).where(HoldRow.rollout.in_(related_ids)).values(rollout=new.id))
    stops = {(stop["job"], stop["replica"]): stop for stop in old.events("replica_stop")}
    for move in session.scalars(select(MoveRow).filter_by(rollout=old.id)).all():
        move.rollout, move.failing_since = new.id, None
        stop = {
            k: v for k, v in stops[move.job, move.replica].items() if k not in ("t", "event", "at")
        }
        old.log("replica_handed_over", job=move.job, replica=move.replica)
        new.log("replica_stop", **stop, inherited=True)
    transitions.hand_over(old, new.id)


def is_being_undone(session: Session, rollout_id: str) -> bool:
    """Return whether a rollback of this rollout is under way."""
    return in_charge(session, rollout_id).id != rollout_id
