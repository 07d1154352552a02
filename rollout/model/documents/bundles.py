"""Documents about bundles."""

from pydantic import Field

from rollout.model.bundle import Image
from rollout.model.documents.base import Document, Timestamp
from rollout.model.platform import Kind
from rollout.model.states import BundleStatus


class StoredBundle(Document):
    """A bundle's manifest, with its status."""

    name: str
    rollback_to: str | None = None
    extends: str | None = None
    requires: str | None = None
    order: dict[Kind, list[str]] = Field(default_factory=dict)
    images: list[Image]
    status: BundleStatus
    status_reason: str | None
    added_at: Timestamp
    added_by: str


class AddedBundle(StoredBundle):
    is_new: bool = Field(exclude=True)  # False: the same bundle had been added before
    packages_checked: int = Field(exclude=True)  # the images that are PLDM packages


class RemovedBundle(Document):
    """A bundle that was removed, and what went with it."""

    name: str
    plans: list[str]  # which were never started
    images: list[str]  # the SHA-256 of each that no other bundle has
