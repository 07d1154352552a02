"""Finds what needs a person anywhere in the fleet, and the command to run for each."""

from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.state.halts import halt_in_force
from rollout.control.state.restores import needs_recovery
from rollout.db.tables import (
    IN_USE,
    ClaimRow,
    DeviceRow,
    HoldRow,
    RolloutPodRow,
    RolloutRow,
    ScheduleRow,
)
from rollout.inventory.bans import ban_on
from rollout.inventory.directives import frozen_pods, frozen_switches
from rollout.inventory.survey import Survey
from rollout.model.documents.directives import Target
from rollout.model.documents.fleet import Attention, AttentionKind, Baseline
from rollout.model.states import NOT_OUT_YET, HoldPurpose, PauseCause, RolloutState
from rollout.model.status import Status
from rollout.model.text import command
from rollout.queries.standing import Standing
from rollout.queries.switches import switches_needing_a_person

# How a schedule's last outcome begins if the run could not do its job.
_FAILED_RUNS = ("it could not", "it is waiting")
_LEFT_WORK = "; for a person: "


def needs_a_person(
    session: Session,
    standing: Standing,
    rollouts: Sequence[Status],
    targets: Sequence[Target],
    baselines: Sequence[Baseline],
) -> list[Attention]:
    """Return the items, the most urgent first."""
    busy = set(session.scalars(select(ClaimRow.pod)))
    found = [
        *_site(session),
        *_rollouts(rollouts),
        *_bans(session, standing.survey, targets, baselines),
        *_schedules(session),
        *_quarantines(standing.survey, busy),
        *switches_needing_a_person(session),
        *_devices(session, standing, busy),
        *_off_target(session, standing, rollouts),
    ]
    return [item for item in found if item.subjects]


def _item(kind: AttentionKind, subjects: Sequence[str], what: str, *words: str) -> Attention:
    return Attention(kind=kind, subjects=[*subjects], what=what, command=command(*words))


def _site(session: Session) -> Iterator[Attention]:
    if why := needs_recovery(session):
        yield _item("restored", ["everything"], why, "recover")
    if why := halt_in_force(session):
        yield _item("halt", ["everything"], why, "halt", "--lift")


def _rollouts(rollouts: Sequence[Status]) -> Iterator[Attention]:
    """Yield the rollouts that won't go on by themselves. Those with one cause share an item."""
    items: dict[object, Attention] = {}
    for status in rollouts:
        kind: AttentionKind
        if status.stalled:
            kind, what = "stalled", f"stalled: {status.stalled}"
        elif status.pause_cause in (PauseCause.HALT, PauseCause.RESTORED):
            continue  # the site's own item covers it
        elif status.pause_cause is PauseCause.APPROVAL:
            kind, what = "approval", status.reason
        elif status.state is RolloutState.PAUSED:
            kind, what = "paused", status.reason
        elif status.site_fault:
            kind, what = "site_fault", status.site_fault
        else:
            continue
        # Going on from a pause is a decision, so the reader is sent to the evidence first.
        is_plain = status.next and kind != "paused"
        run = status.next[0] if is_plain else command("status", status.id)
        item = Attention(kind=kind, subjects=[], what=what, command=run)
        items.setdefault((kind, what, run), item).subjects.append(status.id)
    yield from items.values()


def _bans(
    session: Session, survey: Survey, targets: Sequence[Target], baselines: Sequence[Baseline]
) -> Iterator[Attention]:
    known = survey.needs.known

    def banned_in(layers: Sequence[str]) -> list[str]:
        return [b.name for b in known.release(layers).bundles if b.name in known.banned]

    for target in targets:
        for name in banned_in([target.bundle])[:1] if target.pods else ():
            what = "it is a target, and " + ("" if name == target.bundle else f"its base {name} ")
            clear = ("target", "clear", str(target.id))
            yield _item("banned_target", [target.bundle], f"{what}is banned", *clear)
    for name in sorted(known.banned):
        pods = sorted(
            pod for each in baselines if name in banned_in(each.layers) for pod in each.pods
        )
        rollouts = select(RolloutRow).join(RolloutPodRow).where(RolloutPodRow.pod.in_(pods[:1]))
        rollouts = rollouts.where(RolloutRow.bundle == name, RolloutPodRow.out_at.is_not(None))
        found = session.scalars(rollouts.order_by(RolloutRow.started_at.desc()))
        last = next((row.id for row in found if row.purpose.judges_its_bundle), None)
        words = ("rollback", last) if last else ("bundle", "show", name)
        yield _item("banned_bundle", pods, f"on the banned bundle {name}", *words)


def _schedules(session: Session) -> Iterator[Attention]:
    for row in session.scalars(select(ScheduleRow).order_by(ScheduleRow.name)).all():
        rollout = session.get(RolloutRow, row.last_rollout) if row.last_rollout else None
        if rollout and rollout.state in (RolloutState.ABORTED, RolloutState.ROLLED_BACK):
            what = f"this schedule's last rollout was {rollout.state.replace('_', ' ')}"
            yield _item("schedule", [row.name], what, "status", rollout.id)
        elif (row.last_outcome or "").startswith(_FAILED_RUNS):
            what = f"this schedule's last run failed: {row.last_outcome}"
            yield _item("schedule", [row.name], what, "schedule", "trigger", row.name)
        elif row.converges and _LEFT_WORK in (row.last_outcome or ""):
            what = f"this schedule's last run left work: {row.last_outcome}"
            yield _item("schedule", [row.name], what, "converge", "--dry-run")


def _quarantines(survey: Survey, busy: set[str]) -> Iterator[Attention]:
    rows = (pod.row for pod in survey.pods if pod.row.name not in busy)
    out = {r.name: r.quarantined_by for r in rows if r.quarantined_by and not r.handed_off}
    for pod, rollout in list(out.items())[:1]:
        yield _item("quarantined", list(out), "quarantined", "status", rollout, "--pod", pod)


def _devices(session: Session, standing: Standing, busy: set[str]) -> Iterator[Attention]:
    """Yield each device under its most urgent kind, unless a rollout or a person already has it."""
    survey = standing.survey
    rows = (pod.row for pod in survey.pods)
    taken = busy | {row.name for row in rows if row.quarantined_by}
    listed = _waiting_for_repair(session)

    def new(names: Sequence[str] | set[str], but: set[str] = taken) -> list[str]:
        found = (n for n in names if n not in listed and survey.devices[n].pod not in but)
        fresh = sorted(name for name in found if survey.devices[name].excluded is None)
        listed.update(fresh)
        return fresh

    in_use = select(DeviceRow.name).where(IN_USE)
    is_held = DeviceRow.node.in_(select(HoldRow.node).filter_by(purpose=HoldPurpose.UNHEALTHY))
    off, other, held = (
        session.scalars(in_use.where(condition)).all()
        for condition in (
            DeviceRow.powered_off_by.is_not(None),
            DeviceRow.other_hardware.is_not(None),
            is_held,
        )
    )
    kinds: list[tuple[AttentionKind, list[str], str]] = [
        ("powered_off", new(off, but=busy), "left powered off"),
        ("other_hardware", new(other), "other hardware answers in its slot"),
        ("replaced", new(survey.replaced), "replaced, and not verified since"),
    ]
    for kind, names, what in kinds:
        yield _item(kind, names, what, "repair", *names[:1])
    yield _item("held", new(held), "held until verified", "holds")
    unknown = new(list(survey.unknown)) + standing.switches_unknown
    yield _item("unknown", unknown, "never scanned", "inventory", "scan")
    drifted = new(standing.off_baseline - standing.switches.keys())
    yield _item("off_baseline", drifted, "off its pod's baseline", "inventory", "drift")
    drifted = [each.device for each in standing.switch_drift.off_baseline]
    drifted = [name for name in drifted if not standing.switches[name].failure]
    drifted = [name for name in drifted if not standing.switches[name].claimed_by]
    yield _item("off_baseline", drifted, "off its baseline", "inventory", "drift")


def _off_target(
    session: Session, standing: Standing, rollouts: Sequence[Status]
) -> Iterator[Attention]:
    """Yield the pods that are off target, unless a freeze, a rollout or a schedule explains it."""
    if session.scalar(select(ScheduleRow.name).where(ScheduleRow.converges.is_(True))):
        return
    lacking = standing.pods_off.items()
    off = {pod for bundle, pods in lacking if not ban_on(session, [bundle]) for pod in pods}
    off -= {name for status in rollouts for name, pod in status.pods.items() if not pod.is_final}
    off -= frozen_pods(session).keys()
    yield _item("off_target", sorted(off), "off target, and no rollout has it", "converge")
    lagging = standing.switch_drift.off_target
    banned = {each for each in {each.target for each in lagging} if ban_on(session, [each])}
    off = {each.device for each in lagging if each.target not in banned}
    off -= {name for status in rollouts for name in status.switches} | {*frozen_switches(session)}
    yield _item("switch_off_target", sorted(off), "off target, and no rollout has it", "converge")


def _waiting_for_repair(session: Session) -> set[str]:
    """Return the devices that a live repair has yet to start on."""
    query = select(RolloutPodRow.devices).join(RolloutRow).where(RolloutRow.ended_at.is_(None))
    query = query.where(RolloutRow.repairs.is_not(None), RolloutPodRow.step.in_(NOT_OUT_YET))
    return {name for names in session.scalars(query) for name in names or ()}
