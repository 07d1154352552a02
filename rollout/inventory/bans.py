"""Changes and checks a bundle's status: candidate, promoted, or banned from every device."""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import BundleRow, RolloutPodRow, RolloutRow
from rollout.inventory.bundles import bundle_row, catalogue
from rollout.model.bundle import Bundle
from rollout.model.errors import Conflict
from rollout.model.states import BundleStatus


def ban(session: Session, name: str, reason: str, by_rollout: str | None = None) -> None:
    """Ban a bundle.

    If `by_rollout` is given, resuming that rollout lifts the ban. A person's ban replaces a
    rollout's, but a rollout's never replaces an existing ban.
    """
    row = bundle_row(session, name)
    if row.status is not BundleStatus.BANNED:
        row.status_before_ban, row.status = row.status, BundleStatus.BANNED
    elif by_rollout:
        return
    row.status_reason, row.banned_by_rollout = reason, by_rollout


def lift_ban(session: Session, name: str, reason: str) -> bool:
    """Restore the status that a bundle had before its ban. Return False if it was not banned."""
    row = bundle_row(session, name)
    if row.status is not BundleStatus.BANNED:
        return False
    row.status, row.status_reason = row.status_before_ban or BundleStatus.CANDIDATE, reason
    row.status_before_ban = row.banned_by_rollout = None
    return True


def promote(session: Session, name: str, reason: str) -> None:
    refuse_if_banned(session, [name])
    row = bundle_row(session, name)
    row.status, row.status_reason = BundleStatus.PROMOTED, reason


def ban_on(session: Session, layers: Iterable[str]) -> str | None:
    """Return why these bundles may not be flashed, or None if they may.

    A bundle that includes a banned bundle's images counts as banned too.
    """
    query = select(BundleRow.name, BundleRow.status_reason).filter_by(status=BundleStatus.BANNED)
    reasons = dict(session.execute(query).all())
    bundles = catalogue(session).release(list(layers)).bundles if reasons else ()
    for name in (bundle.name for bundle in bundles if bundle.name in reasons):
        return f"{name} is banned ({reasons[name]}). `rollout bundle ban --lift {name}` lifts that"
    return None


def refuse_if_banned(session: Session, layers: Iterable[str]) -> None:
    if reason := ban_on(session, layers):
        raise Conflict(f"{reason}.")


def banned_within(session: Session, bundle: Bundle) -> str | None:
    """Return a banned bundle whose every image is in this one, or None if there is none."""
    known, own = catalogue(session), {image.sha256 for image in bundle.images}
    for name in sorted(known.banned):
        if own.issuperset(image.sha256 for image in known.bundles[name].images):
            return name
    return None


def staged_from_banned(session: Session, pod: str) -> dict[str, set[str]]:
    """Return the images that now-banned bundles may have left on a pod, as versions by SHA-256."""
    query = (
        select(RolloutRow.bundle)
        .join(BundleRow, BundleRow.name == RolloutRow.bundle)
        .join(RolloutPodRow, RolloutPodRow.rollout == RolloutRow.id)
        .where(BundleRow.status == BundleStatus.BANNED, RolloutPodRow.pod == pod)
    )
    names = session.scalars(query.distinct()).all()
    versions: dict[str, set[str]] = {}
    for image in catalogue(session).release(names).images if names else ():
        versions.setdefault(image.sha256, set()).update(*image.expect.values())
    return versions
