"""Read and record the evidence that a rollout's gates use: interruptions and probe results."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import IN_USE, CoverageRow, DeviceRow, InterruptionRow, PodRow, WatchRow
from rollout.model.interruptions import Comparison
from rollout.model.probes import Probe, ProbeResult
from rollout.planning.gates.exposure import compare
from rollout.planning.state import GateInputs
from rollout.telemetry.exposure import exposure_between
from rollout.telemetry.interruptions import SCHEDULER


def gate_inputs_of(rollout: RolloutRecord) -> GateInputs:
    """Return the gates' stored evidence. It is empty unless the rollout judges its bundle."""
    row = rollout.row
    if not row.purpose.judges_its_bundle:
        return GateInputs()
    return GateInputs(
        comparison=Comparison.model_validate(row.comparison) if row.comparison else None,
        unreadable=rollout.session.scalar(select(WatchRow.unreadable)),
        probes=[ProbeResult.model_validate(result) for result in row.probes.values()],
        probed_at=rollout.maybe_t(row.probed_at),
    )


def comparison_status(session: Session, rollout_id: str) -> tuple[bool, int] | None:
    """Return whether the rollout is at a gate, and the id of the latest interruption.

    Return None if the rollout needs no canary comparison.
    """
    row = RolloutRecord(session, rollout_id).row
    if row.aborting or row.state.ended or not row.purpose.judges_its_bundle:
        return None
    return row.soak_until is not None, session.scalar(select(func.max(InterruptionRow.id))) or 0


def compare_canary(session: Session, rollout_id: str) -> tuple[datetime, Comparison]:
    """Compare interruptions on upgraded and other pods. Return the period's start and the result.

    The whole period is computed afresh, because an interruption may be reported long after it
    happened.
    """
    rollout = RolloutRecord(session, rollout_id)
    since = rollout.row.compared_since
    exposure = exposure_between(session, since, rollout.now, rollout.clock, gate_of=rollout_id)
    found = compare(exposure, rollout.row.bundle)
    covered = select(CoverageRow.id).where(
        (CoverageRow.until >= rollout.row.compared_since) | (CoverageRow.source == SCHEDULER)
    )
    found.is_on_record = session.scalar(covered) is not None
    return rollout.row.compared_since, found


def record_comparison(
    session: Session, rollout_id: str, since: datetime, found: Comparison
) -> None:
    """Store a canary comparison, unless its period has been reset since it was computed."""
    row = RolloutRecord(session, rollout_id).row
    if row.compared_since == since:  # else an operator has just set this evidence aside
        row.comparison = found.model_dump(mode="json")


@dataclass(frozen=True)
class ProbeRound:
    """This holds what is needed to run each of a rollout's probes once."""

    probes: list[Probe]
    wave: int
    began: datetime
    clock: Clock
    values: dict[str, str]
    names: dict[str, list[str]]  # the upgraded and control pods, and their nodes


def probes_to_run(session: Session, rollout_id: str) -> ProbeRound:
    """Return the probes that are not waived, with the pods and nodes that they should examine."""
    rollout = RolloutRecord(session, rollout_id)
    row = rollout.row
    pods = session.execute(select(PodRow.name, PodRow.platform, PodRow.layers)).all()
    upgraded = {name for name, _, layers in pods if row.bundle in layers}
    platforms = {platform for name, platform, _ in pods if name in upgraded}
    control = {name for name, platform, _ in pods if platform in platforms} - upgraded
    nodes = session.execute(select(DeviceRow.pod, DeviceRow.node).where(IN_USE)).all()
    names = {}
    for prefix, members in (("", upgraded), ("control_", control)):
        names[f"{prefix}pods"] = sorted(members)
        names[f"{prefix}nodes"] = sorted(node for pod, node in nodes if node and pod in members)
    waived = {name for name, result in row.probes.items() if result["waived"]}
    probes = [probe for probe in rollout.policy.canary.probes if probe.name not in waived]
    values = {"id": rollout.id, "bundle": row.bundle, "wave": str(row.wave)}
    return ProbeRound(probes, row.wave, rollout.now, rollout.clock, values, names)


def record_probes(
    session: Session, rollout_id: str, probe_round: ProbeRound, results: list[ProbeResult]
) -> None:
    """Store probe results, unless the rollout has ended or changed wave since the probes began."""
    rollout = RolloutRecord(session, rollout_id)
    row = rollout.row
    if row.wave != probe_round.wave or row.state.ended:
        return
    for result in results:
        before = row.probes.get(result.name, {})
        if before.get("verdict") == "fail":
            continue  # a failure is kept until an operator has seen it
        if before.get("verdict") != result.verdict:
            rollout.log("probe", probe=result.name, verdict=result.verdict, reason=result.reason)
        row.probes = row.probes | {result.name: result.model_dump(mode="json")}
    row.probed_at = probe_round.began
