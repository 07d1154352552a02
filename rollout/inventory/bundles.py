"""Registers bundles, and records which ones each pod runs."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import BaselineChangeRow, BundleRow, PodRow
from rollout.files.images import ImageStore
from rollout.files.manifest import Manifest
from rollout.model.bundle import Bundle
from rollout.model.documents.bundles import StoredBundle
from rollout.model.errors import Invalid, NotFound, suggest
from rollout.model.platform import Platform
from rollout.model.release import Catalogue
from rollout.model.stamps import StampTable
from rollout.model.states import BundleStatus
from rollout.model.text import some

# A stored manifest has its packages' comparison stamps under this key, once they have been read.
_STAMPS = "stamps"


def is_new(session: Session, manifest: Manifest) -> bool:
    """Return whether a bundle is new, or False if an identical one was added before.

    Raise an error if its name is taken by other contents, or if it refers to an unknown bundle.
    """
    bundle = manifest.bundle
    names = list(session.scalars(select(BundleRow.name)))
    for key, other in bundle.references.items():
        if other and other not in names:
            raise manifest.file.error(
                (key,), f"no bundle is named {other!r}. Add that one first, or remove this line."
            )
    if bundle.requires and bundle.name not in names:
        _check_stone(manifest, catalogue(session).release([bundle.requires]).bundles)
    if bundle.name in names and find_bundle(session, bundle.name) != bundle:
        raise manifest.file.error(
            ("name",),
            f"{bundle.name} was added with other contents, and bundles never change. "
            "Give this one a new name.",
        )
    return bundle.name not in names


def _check_stone(manifest: Manifest, stone: Sequence[Bundle]) -> None:
    theirs = {platform for bundle in stone for platform in bundle.platforms}
    if theirs.isdisjoint(manifest.bundle.platforms):
        raise manifest.file.error(
            ("requires",),
            f"{stone[-1].name} has images only for {some(sorted(theirs))}, so no pod could run "
            "both. Name another bundle, or remove this line.",
        )


def store_images(manifest: Manifest, store: ImageStore) -> None:
    for sha256, source in manifest.sources.items():
        try:
            store.add(source, sha256)
        except OSError as error:
            raise Invalid(f"{source} could not be stored: {error}. Check the home.") from None


def add_bundle(session: Session, manifest: Manifest, operator: Operator) -> bool:
    """Register a bundle, and return whether it was new."""
    if not is_new(session, manifest):
        return False
    bundle = manifest.bundle
    document = bundle.model_dump(mode="json")
    session.add(
        BundleRow(name=bundle.name, manifest=document, added_at=utc_now(), added_by=operator.name)
    )
    operator.record(session, "bundle add", bundle.name)
    return True


def bundle_row(session: Session, name: str) -> BundleRow:
    row = session.get(BundleRow, name)
    if row is None:
        names = list(session.scalars(select(BundleRow.name)))
        hint = suggest(name, names) if names else "Add it with `rollout bundle add MANIFEST`."
        raise NotFound(f"No bundle is named {name!r}. {hint}")
    return row


def find_bundle(session: Session, name: str) -> Bundle:
    return Bundle.model_validate(_as_written(bundle_row(session, name).manifest))


def _as_written(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if key != _STAMPS}


def catalogue(session: Session, store: ImageStore | None = None) -> Catalogue:
    """Return every bundle. Stamps that `record_stamps` has not stored yet are read from `store`."""
    bundles, banned = [], set()
    table: dict[str, dict[str, int]] = {}
    for bundle, stamps, status in _stored(session):
        bundles.append(bundle)
        banned |= {bundle.name} if status is BundleStatus.BANNED else set()
        found = store.stamps(bundle.images) if store and stamps is None else stamps
        for sha256, own in (found or {}).items():
            table.setdefault(sha256, {}).update(own)
    return Catalogue(bundles, table, banned)


def record_stamps(session: Session, store: ImageStore) -> None:
    """Store the comparison stamps of the bundles that lack them, such as an earlier release's."""
    for bundle, stamps, _ in _stored(session):
        if stamps is None and (found := store.stamps(bundle.images)) is not None:
            row = bundle_row(session, bundle.name)
            row.manifest = row.manifest | {_STAMPS: found}
            session.flush()


def _stored(session: Session) -> list[tuple[Bundle, StampTable | None, BundleStatus]]:
    query = select(cast(BundleRow.manifest, Text), BundleRow.status).order_by(BundleRow.added_at)
    return [(*_parse(manifest), status) for manifest, status in session.execute(query)]


@lru_cache(maxsize=1024)
def _parse(manifest: str) -> tuple[Bundle, StampTable | None]:
    stored = json.loads(manifest)
    return Bundle.model_validate(_as_written(stored)), stored.get(_STAMPS)


def adopt(session: Session, pod: PodRow, name: str, known: Catalogue, platform: Platform) -> None:
    """Record that a pod has been given a bundle.

    A fix becomes the pod's baseline only if it extends the current baseline.
    """
    bundle = known.bundles[name]
    set_layers(session, pod, known.layers_after(name, pod.layers, platform))
    if not bundle.is_fix or pod.baseline == bundle.extends:
        pod.baseline = name


def restore(session: Session, pod: PodRow, layers: list[str], known: Catalogue) -> None:
    """Replace a pod's layers, and work out its baseline from them."""
    set_layers(session, pod, layers)
    pod.baseline = None
    for name in layers:
        if not known.bundles[name].is_fix or pod.baseline == known.bundles[name].extends:
            pod.baseline = name


def set_layers(session: Session, pod: PodRow, layers: list[str]) -> None:
    if layers != pod.layers:
        pod.layers = layers
        session.add(BaselineChangeRow(pod=pod.name, at=utc_now(), layers=layers))


def describe_bundle(session: Session, name: str) -> StoredBundle:
    row = bundle_row(session, name)
    return StoredBundle(
        **_as_written(row.manifest),
        status=row.status,
        status_reason=row.status_reason,
        added_at=row.added_at,
        added_by=row.added_by,
    )


def list_bundles(session: Session) -> list[StoredBundle]:
    names = session.scalars(select(BundleRow.name).order_by(BundleRow.added_at)).all()
    return [describe_bundle(session, name) for name in names]
