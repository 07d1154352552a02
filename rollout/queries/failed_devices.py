"""Looks up a device as one rollout knew it, and what has happened to it since."""

from sqlalchemy import select

from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import (
    DeviceResultRow,
    DeviceRow,
    FirmwareChangeRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.model.progress import DeviceStep, Progress
from rollout.model.states import ON_BUNDLE


def serial_then(rollout: RolloutRecord, result: DeviceResultRow, device: DeviceRow) -> str | None:
    """Return the serial number that a device had during a rollout.

    The slot may hold other hardware now, which must not be sent for repair by mistake.
    """
    if hardware := Progress.model_validate(result.progress).hardware:
        return hardware.serial
    history = FirmwareChangeRow
    query = select(history.seen_at, history.serial).filter_by(device=device.name)
    seen = rollout.session.execute(query.order_by(history.id)).all()
    if not seen:
        return device.serial
    by_then = [serial for at, serial in seen if at <= (rollout.row.ended_at or rollout.now)]
    return by_then[-1] if by_then else None


def resolution(rollout: RolloutRecord, device: DeviceRow) -> str | None:
    """Return why a device that was left behind no longer needs repair, or None if it does."""
    if device.retired_at:
        return "retired"
    later = (
        select(DeviceResultRow)
        .join(RolloutRow)
        .join(
            RolloutPodRow,
            (RolloutPodRow.rollout == RolloutRow.id) & (RolloutPodRow.pod == DeviceResultRow.pod),
        )
        .where(RolloutPodRow.step.in_(ON_BUNDLE))  # otherwise its pod failed, and it stays held
        .where(
            DeviceResultRow.device == device.name, RolloutRow.started_at > rollout.row.started_at
        )
    )
    for result in rollout.session.scalars(later.order_by(RolloutRow.started_at)):
        if not result.error and result.progress.get("step") == DeviceStep.VERIFIED:
            return f"verified by {result.rollout}"
    return None
