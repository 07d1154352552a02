"""Defines the `rollout bundle` commands."""

from pathlib import Path
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import BundleName, Json, Reason, Yes
from rollout.model.text import count

app = typer.Typer(
    help="Register firmware bundles, and show, promote, ban or remove them.", no_args_is_help=True
)


@app.command()
def add(
    context: typer.Context, manifest: Path, reason: Reason = None, as_json: Json = False
) -> None:
    """Check a manifest, and copy its images into the store."""
    bundle = common.site_of(context).bundles.add(manifest, reason=reason)
    images = f"{count(len(bundle.images), 'image')}, {bundle.packages_checked} checked"
    added = f"Added {bundle.name}: {images} as PLDM packages."
    common.report(as_json, bundle, added if bundle.is_new else f"{bundle.name} was already added.")


@app.command()
def remove(
    context: typer.Context,
    name: BundleName,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Remove a bundle that was never used, with its plans and the images that only it has."""
    removed = common.site_of(context).bundles.remove(name, reason=reason)
    gone = f"{count(len(removed.images), 'image')} and {count(len(removed.plans), 'plan')}"
    common.report(as_json, removed, f"Removed {name}, with {gone}.")


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show the bundles, oldest first."""
    from rollout.report.inventory import bundles_view

    bundles = common.as_documents(common.site_of(context).bundles.list())
    view = bundles_view(bundles) if bundles else "There are no bundles. Run `rollout bundle add`."
    common.report(as_json, {"bundles": bundles}, view)


@app.command()
def show(context: typer.Context, name: BundleName, as_json: Json = False) -> None:
    """Show a bundle's images, and the versions that it expects."""
    from rollout.report.bundles import bundle_with_references

    bundle = common.site_of(context).bundles.get(name).model_dump(mode="json")
    common.report(as_json, bundle, bundle_with_references(bundle))


@app.command()
def promote(
    context: typer.Context,
    name: BundleName,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Mark a bundle as good, so that no schedule tries it or any older candidate."""
    bundle = common.site_of(context).bundles.promote(name, reason=reason)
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
    """Stop a bundle from being flashed anywhere. Its rollouts pause; pods that have it keep it."""
    bundles = common.site_of(context).bundles
    bundle = (bundles.lift_ban if lift else bundles.ban)(name, reason=reason)
    status = "a candidate" if bundle.status == "candidate" else bundle.status
    common.report(as_json, bundle, f"{name} is {status}.")


@app.command()
def inspect(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    manifest: Annotated[Path | None, typer.Option(help="Write a draft manifest here.")] = None,
    platform: Annotated[
        list[str] | None, typer.Option(help="A platform to name in the draft. Repeatable.")
    ] = None,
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
