"""Reads a rollout's full record, and the facts that the audit checks it against."""

from datetime import datetime
from heapq import merge

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.plans.plans import find_plan
from rollout.control.state.binding import profiles_of
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import DeviceChangeRow, DeviceRow, IntentRow, PlanRow, PodRow
from rollout.model.events import Event, event
from rollout.model.policy import Policy
from rollout.model.states import Mode
from rollout.planning.audit.audit import AuditInput
from rollout.planning.forecast.ethernet import peers_of

# What an intent does, by its first word. A cycle is a power-on, as the tray may boot by itself.
_EFFECTS = {
    "stage": "stage",
    "off": "power_off",
    "off_again": "power_off",
    "cycle": "power_on",
    "on": "power_on",
}


def every_event(session: Session, rollout_id: str) -> list[Event]:
    """Return a rollout's events, merged with its journalled uploads, power actions and commands."""
    rollout = RolloutRecord(session, rollout_id)
    otherwise = "check" if rollout.row.mode is Mode.VERIFY else "change"
    intents = select(IntentRow).where(
        IntentRow.rollout == rollout_id, IntentRow.device.is_not(None)
    )
    actions = [
        event(
            rollout.t(row.at),
            "device_action",
            pod=row.pod,
            device=row.device,
            action=row.action,
            does=_EFFECTS.get(row.action.split()[0].rstrip(":"), otherwise),
            at=row.at.isoformat(),
        )
        for row in session.connection().execute(intents.order_by(IntentRow.at, IntentRow.id))
    ]
    return list(
        merge(rollout.events(), actions, key=lambda each: datetime.fromisoformat(each["at"]))
    )


def audit_input_of(session: Session, rollout_id: str) -> AuditInput:
    rollout, plan = RolloutRecord(session, rollout_id), find_plan(session, rollout_id)
    nodes = select(DeviceRow.node, DeviceRow.name).where(DeviceRow.node != DeviceRow.name)
    return AuditInput(
        policy=Policy.model_validate(session.get_one(PlanRow, rollout_id).policy),
        platforms=profiles_of(session, rollout_id),
        pools=_pools_at(session, rollout.row.started_at),
        waves={row.pod: row.wave for row in rollout.pods()},
        reserves={(pool.fabric, pool.platform): pool.reserve for pool in plan.reserves},
        began=rollout.row.started_at.timestamp(),
        in_place=rollout.row.mode is not Mode.OUTAGE,
        p90={platform: times.p90 for platform, times in plan.step_times.items()},
        device_of={node or "": name for node, name in session.execute(nodes)},
        sharing_leaves=peers_of(g.pods for g in plan.ethernet.leaves) if plan.ethernet else {},
    )


def _pools_at(session: Session, moment: datetime) -> dict[str, tuple[str, str]]:
    """Return each pod's fabric and platform as they were then, or when it was imported since."""
    pods = session.execute(select(PodRow.name, PodRow.fabric, PodRow.platform))
    pools = {name: (fabric, platform) for name, fabric, platform in pods}
    later = select(DeviceChangeRow.was).where(DeviceChangeRow.until > moment)
    for was in filter(None, session.scalars(later.order_by(DeviceChangeRow.id.desc()))):
        pools[was["pod"]] = was["fabric"], was["platform"]
    return pools
