"""Ranks compute trays by their recent faults, since a tray that has failed tends to fail again."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import IN_USE, DeviceRow, TrayFaultRow
from rollout.model.interruptions import Suspect
from rollout.model.platform import Kind
from rollout.model.text import count
from rollout.planning.gates.exposure import incidents_of

# Anything from 14 to 30 days predicts about as well. See benchmarks/suspects.py.
_HALF_LIFE = timedelta(days=21)
_REMEMBERED_FOR = timedelta(days=180)  # by then a fault counts for under 0.003
_STANDING_FAULT = 1.0  # a fault that a tray still shows counts as much as one of today


def suspects(session: Session, at: datetime, pods: Iterable[str] | None = None) -> list[Suspect]:
    """Return the trays that have had faults by this time, the most suspect first.

    The faults of hardware that has since been replaced are left out.
    """
    faults = _faults_by_tray(session, at)
    has_any = DeviceRow.name.in_(select(TrayFaultRow.device)) | DeviceRow.has_faults
    query = select(DeviceRow).where(IN_USE, DeviceRow.kind == Kind.COMPUTE, has_any)
    found = []
    for tray in session.scalars(query if pods is None else query.where(DeviceRow.pod.in_(pods))):
        own = [each for each in faults[tray.name] if each[0] >= (tray.hardware_since or each[0])]
        score = sum(share * 0.5 ** ((at - then) / _HALF_LIFE) for then, share in own)
        score += _STANDING_FAULT * tray.has_faults
        if score:
            found.append(
                Suspect(
                    device=tray.name,
                    pod=tray.pod,
                    node=tray.node,
                    score=round(score, 4),
                    reason=_reason(own, tray.has_faults),
                )
            )
    return sorted(found, key=lambda suspect: (-suspect.score, suspect.device))


def _faults_by_tray(session: Session, at: datetime) -> dict[str, list[tuple[datetime, float]]]:
    """Return when each tray failed, with its share of the blame for that incident."""
    query = select(TrayFaultRow.at, TrayFaultRow.incident, TrayFaultRow.device)
    rows = session.execute(query.where(TrayFaultRow.at.between(at - _REMEMBERED_FOR, at)))
    faults = defaultdict(list)
    for incident in incidents_of((then.timestamp(), name, tray) for then, name, tray in rows):
        trays = set(incident.pods)
        for tray in trays:
            faults[tray].append((datetime.fromtimestamp(incident.at, at.tzinfo), 1 / len(trays)))
    return faults


def _reason(faults: list[tuple[datetime, float]], has_standing_fault: bool) -> str:
    parts = []
    if faults:
        shared = sum(share < 1 for _, share in faults)
        parts.append(
            f"{count(len(faults), 'interruption')} in {_REMEMBERED_FOR.days} days"
            + f" ({shared} shared with other trays)" * bool(shared)
            + f", the last on {faults[-1][0]:%Y-%m-%d}"
        )
    if has_standing_fault:
        parts.append("it showed a fault before and after its last upgrade")
    return "; ".join(parts)
