"""Registers bundles, and records which ones each pod runs."""

from functools import lru_cache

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


def is_new(session: Session, manifest: Manifest) -> bool:
    """Return whether a bundle is new, or False if an identical one was added before.

    Raise an error if its name is taken by other contents, or if it refers to an unknown bundle.
    """
    bundle = manifest.bundle
    names = list(session.scalars(select(BundleRow.name)))
    for key, other in (("rollback_to", bundle.rollback_to), ("extends", bundle.extends)):
        if other and other not in names:
            raise manifest.file.error(
                (key,), f"no bundle is named {other!r}. Add that one first, or remove this line."
            )
    if bundle.name in names and find_bundle(session, bundle.name) != bundle:
        raise manifest.file.error(
            ("name",),
            f"{bundle.name} was added with other contents, and bundles never change. "
            "Give this one a new name.",
        )
    return bundle.name not in names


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
    return Bundle.model_validate(bundle_row(session, name).manifest)


def catalogue(session: Session) -> Catalogue:
    manifests = select(cast(BundleRow.manifest, Text)).order_by(BundleRow.added_at)
    return Catalogue([_parse(manifest) for manifest in session.scalars(manifests)])


@lru_cache(maxsize=1024)
def _parse(manifest: str) -> Bundle:
    return Bundle.model_validate_json(manifest)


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
        **row.manifest,
        status=row.status,
        status_reason=row.status_reason,
        added_at=row.added_at,
        added_by=row.added_by,
    )


def list_bundles(session: Session) -> list[StoredBundle]:
    names = session.scalars(select(BundleRow.name).order_by(BundleRow.added_at)).all()
    return [describe_bundle(session, name) for name in names]
