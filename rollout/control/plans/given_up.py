"""Find the work that failed or was called off, which the next converge must not begin again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.db.tables import (
    CommandRow,
    DeviceResultRow,
    DeviceRow,
    FirmwareChangeRow,
    RolloutPodRow,
    RolloutRow,
    TargetRow,
)
from rollout.model.progress import Progress
from rollout.model.states import PodStep


def failed_devices(session: Session) -> dict[str, tuple[str, str]]:
    """Return the devices that converging has failed on, each with the bundle and a sentence.

    A failure is forgotten once other hardware is in the slot, or a later rollout has passed it.
    A device that was out of reach or held by someone else wasn't tried, so it gets one more turn.
    One that only failed its check gets another when someone sets a target.
    """
    result, failed = DeviceResultRow, dict[str, tuple[str, str]]()
    by_converge = select(result.device).join(RolloutRow).where(RolloutRow.converges.is_(True))
    suspects = by_converge.where(result.error.is_not(None))
    history = FirmwareChangeRow
    first_seen = select(history.device, func.min(history.seen_at)).where(
        history.device.in_(suspects), history.serial == DeviceRow.serial
    )
    arrived = dict(session.execute(first_seen.join(DeviceRow).group_by(history.device)).all())
    tried_at = func.coalesce(RolloutPodRow.out_at, RolloutPodRow.checked_at, RolloutRow.started_at)
    its_pod = (RolloutPodRow.rollout == result.rollout) & (RolloutPodRow.pod == result.pod)
    query = select(result, RolloutRow, tried_at).select_from(result)
    query = query.join(RolloutRow).join(RolloutPodRow, its_pod).where(result.device.in_(suspects))
    target_set_at = session.scalar(select(func.max(TargetRow.created_at)))
    excused = set()
    for row, rollout, at in session.execute(query.order_by(tried_at)):
        progress = Progress.model_validate(row.progress)
        is_untouched = not (progress.touched or progress.attempted)
        if not row.error:
            failed.pop(row.device, None)
            excused.discard(row.device)
        elif not rollout.converges or arrived.get(row.device, at) > at:
            pass
        elif is_untouched and target_set_at and target_set_at > at:
            failed.pop(row.device, None)
        elif is_untouched and progress.hardware is None and row.device not in excused:
            excused.add(row.device)
        else:
            why = f"it failed in {rollout.id}, and converge doesn't try again: {row.error}"
            failed[row.device] = rollout.bundle, why
    return failed


@dataclass(frozen=True)
class Stop:
    """Says when and why work on a pod was given up."""

    at: datetime
    why: str
    devices: Sequence[str]


def called_off(session: Session) -> dict[tuple[str, str | None], Stop]:
    """Return the work that an operator aborted or skipped, by pod and bundle. A repair has none.

    A pod that two converge rollouts have blocked counts too, since a third would fare no better.
    """
    is_abort = (CommandRow.command == "abort") & (CommandRow.subject == RolloutRow.id)
    is_skip = (
        (CommandRow.command == "pod skip")
        & (CommandRow.subject == RolloutPodRow.pod)
        & (RolloutPodRow.step == PodStep.SKIPPED)
        & (CommandRow.at > RolloutRow.started_at)
    )
    row = RolloutPodRow
    query = select(row.pod, row.devices, RolloutRow, CommandRow).select_from(row).join(RolloutRow)
    query = query.join(CommandRow, is_abort | is_skip).where(row.step != PodStep.UPGRADED)
    replaced = select(DeviceRow.name, DeviceRow.replaced_at).where(
        DeviceRow.replaced_at.is_not(None)
    )
    replaced_at, stops = dict(session.execute(replaced).all()), {}
    for pod, devices, rollout, logged in session.execute(query.order_by(CommandRow.id)):
        verb = "aborted" if logged.command == "abort" else "skipped it in"
        same = [name for name in devices or () if (replaced_at.get(name) or logged.at) <= logged.at]
        stop = Stop(logged.at, f"{logged.actor} {verb} {rollout.id}", same)
        stops[pod, None if rollout.repairs else rollout.bundle] = stop
    blocked = select(row.pod, row.reason, RolloutRow).join(RolloutRow).filter_by(converges=True)
    blocked = blocked.filter_by(repairs=None).where(row.step == PodStep.BLOCKED)
    earlier: dict[tuple[str, str | None], datetime] = {}
    for pod, reason, rollout in session.execute(blocked.order_by(RolloutRow.started_at)):
        key = pod, rollout.bundle
        if key in earlier and (key not in stops or stops[key].at < earlier[key]):
            stops[key] = Stop(earlier[key], f"{rollout.id} blocked it again: {reason}", ())
        earlier[key] = rollout.started_at
    return stops
