"""Removes a bundle that was never used."""

from collections.abc import Iterator

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.db.command_log import Operator
from rollout.db.tables import (
    BaselineChangeRow,
    PlanRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
    SwitchRow,
    TargetRow,
)
from rollout.inventory.bundles import bundle_row, catalogue
from rollout.model.documents.bundles import RemovedBundle
from rollout.model.errors import Conflict
from rollout.model.text import command, some


def remove_bundle(session: Session, name: str, operator: Operator) -> RemovedBundle:
    """Remove a bundle and its plans, or raise Conflict if anything else refers to it.

    The caller deletes the images that the result lists, once this has been committed.
    """
    row = bundle_row(session, name)
    for use, users in _uses(session, name):
        if users:
            raise Conflict(
                f"{name} can't be removed, since {use.format(some(sorted(users)))}. "
                f"To keep it off devices, run `{command('bundle', 'ban', name)}`."
            )
    bundles = catalogue(session).bundles
    own = {image.sha256 for image in bundles.pop(name).images}
    shared = {image.sha256 for bundle in bundles.values() for image in bundle.images}
    plans = sorted(session.scalars(select(PlanRow.id).filter_by(bundle=name)))
    session.execute(delete(PlanRow).filter_by(bundle=name))
    session.delete(row)
    operator.record(session, "bundle remove", name)
    return RemovedBundle(name=name, plans=plans, images=sorted(own - shared))


def _uses(session: Session, name: str) -> Iterator[tuple[str, set[str]]]:
    """Yield each way that a bundle can be in use, with whatever uses this one in that way."""
    yield "rollout {} used it", set(session.scalars(select(RolloutRow.id).filter_by(bundle=name)))
    pods = session.execute(select(PodRow.name, PodRow.layers, PodRow.baseline))
    yield "it is the firmware of {}", {p for p, layers, base in pods if name in (*layers, base)}
    switches = session.scalars(select(SwitchRow.name).filter_by(baseline=name))
    yield "it is the software of {}", set(switches)
    history = session.execute(select(BaselineChangeRow.pod, BaselineChangeRow.layers))
    yield "it was once the firmware of {}", {pod for pod, layers in history if name in layers}
    targets = session.scalars(select(TargetRow.author).filter_by(bundle=name))
    yield "it has been a target, set by {}", set(targets)
    bundles = catalogue(session).bundles.values()
    yield "the manifest of {} names it", {b.name for b in bundles if name in b.references.values()}

    ways_back = select(RolloutRow.id, RolloutRow.rollback_to, PlanRow.document["rollback"])
    ways_back = ways_back.join(PlanRow, PlanRow.id == RolloutRow.id)
    goals = session.execute(select(RolloutPodRow.rollout, RolloutPodRow.goal))
    yield (
        "it is the way back for rollout {}",
        {
            rollout
            for rollout, chosen, planned in session.execute(ways_back)
            if name == chosen or name in (planned or {}).get("to", ())
        }
        | {rollout for rollout, goal in goals if name in (goal or ())},
    )
