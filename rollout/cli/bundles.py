"""`rollout bundle`."""

from pathlib import Path
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import BundleName, Json, Reason, Yes
from rollout.model.text import count

app = typer.Typer(
    help="Register firmware bundles, show them, promote and ban them.", no_args_is_help=True
)


@app.command()
def add(
    context: typer.Context, manifest: Path, reason: Reason = None, as_json: Json = False
) -> None:
    """Check a manifest, and copy its images into the store."""
    from rollout.files.images import ImageStore
    from rollout.files.manifest import read_manifest
    from rollout.inventory import bundles

    home = common.home_of(context)
    read = read_manifest(manifest, home.platforms)
    database = common.open_database(home)
    with database.read() as session:
        bundles.is_new(session, read)  # a refusal must come before the store is touched
    bundles.store_images(read, ImageStore(home.images))
    with database.write() as session:
        added = bundles.add_bundle(session, read, common.operator(reason))
        document = bundles.describe_bundle(session, read.bundle.name)
    name, images = read.bundle.name, count(len(read.bundle.images), "image")
    images += f", {len(read.packages)} checked as PLDM packages"
    common.report(
        as_json, document, f"Added {name}: {images}." if added else f"{name} was already added."
    )


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show the bundles, oldest first."""
    from rollout.inventory.bundles import list_bundles
    from rollout.report.inventory import bundles_view

    with common.open_database(common.home_of(context)).read() as session:
        bundles = list_bundles(session)
    view = bundles_view(bundles) if bundles else "There are no bundles. Run `rollout bundle add`."
    common.report(as_json, {"bundles": bundles}, view)


@app.command()
def show(context: typer.Context, name: BundleName, as_json: Json = False) -> None:
    """Show a bundle's images, and the versions that it expects."""
    from rollout.inventory.bundles import describe_bundle
    from rollout.report.inventory import bundle_view

    with common.open_database(common.home_of(context)).read() as session:
        bundle = describe_bundle(session, name)
    common.report(as_json, bundle, bundle_view(bundle))


@app.command()
def promote(
    context: typer.Context,
    name: BundleName,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Mark a bundle as good, so that no schedule tries it or any older candidate."""
    from rollout.inventory import bans
    from rollout.inventory.bundles import describe_bundle

    operator = common.operator(reason)
    with common.open_database(common.home_of(context)).write() as session:
        describe_bundle(session, name)
        bans.promote(session, name, operator.by("promoted"))
        operator.did(session, "bundle promote", name)
        bundle = describe_bundle(session, name)
    common.report(as_json, bundle, f"{name} is promoted.")


@app.command()
def ban(
    context: typer.Context,
    name: BundleName,
    lift: Annotated[bool, typer.Option("--lift", help="Allow it again.")] = False,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Keep a bundle from every device. Rollouts of it pause; pods that have it keep it."""
    from rollout.inventory import bans
    from rollout.inventory.bundles import describe_bundle

    desk = common.dispatch(context, reason)
    with desk.database.write() as session:
        if not lift:
            bans.ban(session, name, desk.operator.by("banned"))
        if not lift or bans.lift_ban(session, name, desk.operator.by("its ban was lifted")):
            desk.operator.did(session, "bundle ban" + " --lift" * lift, name)
        bundle = describe_bundle(session, name)
    desk.wake_all()
    status = "a candidate" if bundle["status"] == "candidate" else bundle["status"]
    common.report(as_json, bundle, f"{name} is {status}.")


@app.command()
def inspect(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    manifest: Annotated[Path | None, typer.Option(help="Write a draft manifest here.")] = None,
    platform: Annotated[list[str] | None, typer.Option(help="For the draft. Repeatable.")] = None,
    as_json: Json = False,
) -> None:
    """Show what is in .fwpkg files, and check that they are whole."""
    from dataclasses import asdict

    from rollout.files.draft import write_draft
    from rollout.files.fwpkg import read_package
    from rollout.report.inventory import packages_view

    packages = {file: read_package(file) for file in files}
    if manifest:
        write_draft(manifest, packages, platform or ())
    document = {"packages": [{"file": str(file), **asdict(p)} for file, p in packages.items()]}
    common.report(as_json, document, packages_view(packages))
    if manifest:
        common.show(f"\nFinish the draft in {manifest}, and then add it.", stderr=True)
