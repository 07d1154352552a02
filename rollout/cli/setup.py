"""Defines `rollout init` and `schema`."""

import json
from typing import Annotated, Literal

import typer

from rollout.cli import common
from rollout.cli.common import Json
from rollout.model.errors import InputError

app = typer.Typer()


@app.command()
def init(
    context: typer.Context,
    scheduler: Annotated[
        Literal["slurm", "kubernetes", "none"] | None,
        typer.Option(help="The site's scheduler. For http, edit the file afterwards."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a commented site.yaml in the home. It never replaces one."""
    from importlib.resources import files

    from rollout.files.saving import replacing
    from rollout.files.schemas import json_schema

    home = common.home_of(context)
    if home.site_file.exists():
        raise InputError(f"{home.site_file} exists. Edit it, or name another folder with --home.")
    text = (files("rollout.files") / "first_site.yaml").read_text(encoding="utf-8")
    if scheduler:
        text = text.replace("# scheduler:\n#   kind: slurm", f"scheduler:\n  kind: {scheduler}")
    home.create()
    with replacing(home.path / "site.schema.json") as draft:
        draft.write_text(json.dumps(json_schema("site"), indent=2) + "\n")
    with replacing(home.site_file) as draft:
        draft.write_text(text, encoding="utf-8")
    to_do = "check how it logs in" if scheduler else "choose its scheduler and check how it logs in"
    common.report(
        as_json,
        {"site": str(home.site_file)},
        f"Wrote {home.site_file}.\nNext, {to_do}. Then: rollout inventory probe ADDRESS",
    )


@app.command()
def schema(
    kind: Literal["site", "bundle", "policy", "jobs", "netbox", "platform", "dialect"],
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    """Print the JSON Schema of an input file, for your editor or your CI."""
    from rollout.files.schemas import json_schema

    print(json.dumps(json_schema(kind), indent=None if as_json else 2))
