"""Registers, promotes, bans and removes bundles."""

from collections.abc import Mapping
from pathlib import Path

from sqlalchemy.orm import Session

from rollout.files.images import ImageStore
from rollout.files.manifest import read_manifest
from rollout.inventory import bans, bundles
from rollout.inventory.baselines import find_baselines
from rollout.inventory.bundle_removal import remove_bundle
from rollout.inventory.switches import find_switch_baselines
from rollout.model.documents.bundles import AddedBundle, RemovedBundle, StoredBundle
from rollout.model.states import BundleStatus
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case


class Bundles(Resource[Calling]):
    name = "bundles"

    @use_case
    async def add(
        self,
        manifest: str | Path,
        *,
        images: Mapping[str, Path] | None = None,
        reason: str | None = None,
    ) -> AddedBundle:
        """Check a manifest, copy its images into the store, and register it as a candidate.

        `images` gives the file for each `file` in the manifest, if they are not where it says.
        """
        context = self._context
        read = await context.run(read_manifest, Path(manifest), context.home.platforms, images)
        # A refusal must come before the store is touched.
        is_new = await context.read(bundles.is_new, read)
        if is_new and (banned := await context.read(bans.banned_within, read.bundle)):
            why = f"{read.bundle.name} has every image of {banned}, which is banned. "
            context.principal.authorize("bundles.add(banned)", why)
        store = ImageStore(context.home.images)
        await context.run(bundles.store_images, read, store)

        def add(session: Session) -> AddedBundle:
            is_new = bundles.add_bundle(session, read, context.operator(reason))
            bundles.record_stamps(session, store)
            find_baselines(session)
            find_switch_baselines(session)
            stored = bundles.describe_bundle(session, read.bundle.name)
            return AddedBundle(**dict(stored), is_new=is_new, packages_checked=len(read.packages))

        return await context.write(add)

    @use_case
    async def remove(self, name: str, *, reason: str | None = None) -> RemovedBundle:
        """Remove a bundle that was never used, with its plans and the images that only it has."""
        context = self._context

        def remove(session: Session) -> RemovedBundle:
            if bundles.bundle_row(session, name).status is BundleStatus.BANNED:
                why = f"Removing {name} would lift its ban. "
                context.principal.authorize("bundles.remove(banned)", why)
            return remove_bundle(session, name, context.operator(reason))

        removed = await context.write(remove)
        for sha256 in removed.images:
            await context.run(ImageStore(context.home.images).remove, sha256)
        return removed

    @use_case
    async def promote(self, name: str, *, reason: str | None = None) -> StoredBundle:
        """Mark a bundle as good, so that no schedule tries it or any older candidate."""
        operator = self._context.operator(reason)

        def promote(session: Session) -> StoredBundle:
            bundles.bundle_row(session, name)
            bans.promote(session, name, operator.describe("promoted"))
            operator.record(session, "bundle promote", name)
            return bundles.describe_bundle(session, name)

        return await self._context.write(promote)

    @use_case
    async def ban(self, name: str, *, reason: str | None = None) -> StoredBundle:
        """Keep a bundle from every device. Rollouts of it pause, and pods that have it keep it."""
        operator = self._context.operator(reason)

        def ban(session: Session) -> StoredBundle:
            bans.ban(session, name, operator.describe("banned"))
            operator.record(session, "bundle ban", name)
            return bundles.describe_bundle(session, name)

        bundle = await self._context.write(ban)
        await self._context.wake_all()
        return bundle

    @use_case
    async def lift_ban(self, name: str, *, reason: str | None = None) -> StoredBundle:
        """Give a bundle back the status that it had before its ban."""
        operator = self._context.operator(reason)

        def lift(session: Session) -> StoredBundle:
            if bans.lift_ban(session, name, operator.describe("its ban was lifted")):
                operator.record(session, "bundle ban --lift", name)
            return bundles.describe_bundle(session, name)

        bundle = await self._context.write(lift)
        await self._context.wake_all()
        return bundle

    @use_case
    async def get(self, name: str) -> StoredBundle:
        """Return a bundle's manifest and status."""
        return await self._context.read(bundles.describe_bundle, name)

    @use_case
    async def list(self) -> list[StoredBundle]:
        """Return every bundle, oldest first."""
        return await self._context.read(bundles.list_bundles)
