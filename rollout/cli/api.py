"""Defines `rollout api` and the `rollout token` commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, Yes
from rollout.model.errors import InputError

app = typer.Typer()
token_app = typer.Typer(help="Create, list and revoke the HTTP API's tokens.", no_args_is_help=True)


@app.command()
def api(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port, or 0 for any.")] = 8480,
    tls_cert: Annotated[
        Path | None, typer.Option(help="The server's certificate and its chain, in PEM.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="That certificate's key, in PEM.")] = None,
    behind_proxy: Annotated[
        bool, typer.Option("--behind-proxy", help="A proxy in front of it provides TLS.")
    ] = False,
) -> None:
    """Serve the HTTP API and the live page, until stopped."""
    if bool(tls_cert) != bool(tls_key):
        raise InputError("--tls-cert and --tls-key go together. Add the other.")
    if lacking := missing_for_api():
        raise InputError(f"The API needs {lacking}. Run pip install '.[api]'.")
    from rollout.http.server import serve

    tls = (tls_cert, tls_key) if tls_cert and tls_key else None
    serve(common.home_of(context), (host, port), tls, behind_proxy, common.show)


def missing_for_api() -> str | None:
    """Return a library of the extra `api` that is not installed, or None."""
    from importlib.util import find_spec

    needed = ("fastapi", "uvicorn", "jwt", "limits", "cachetools")
    return next((name for name in needed if find_spec(name) is None), None)


@token_app.command()
def create(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="Its owner, as `rollout log` will name them.")],
    role: Annotated[
        Literal["viewer", "operator", "approver", "admin"],
        typer.Option(help="Each role includes those before it."),
    ],
    fabric: Annotated[
        list[str] | None, typer.Option(help="Limit it to this fabric. Repeatable.")
    ] = None,
    expires: Annotated[str, typer.Option(metavar="DURATION", help="How long it works.")] = "90d",
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Make a token, and print it. It can't be shown again."""
    tokens = common.site_of(context).tokens
    made = tokens.create(name, role=role, fabrics=fabric or (), expires=expires, reason=reason)
    common.report(as_json, made, made.token)
    if not as_json:
        common.show(
            f"That is {name}'s token, until {made.expires_at:%Y-%m-%d %H:%M} UTC. It can't be "
            "shown again. Its owner exports it as ROLLOUT_TOKEN.",
            stderr=True,
        )


@token_app.command("list")
def list_(
    context: typer.Context,
    past: Annotated[bool, typer.Option("--all", help="Also the expired and revoked.")] = False,
    as_json: Json = False,
) -> None:
    """Show who has a token, with what role, and until when."""
    from rollout.report.text import table

    tokens = common.site_of(context).tokens.list(with_past=past)
    rows = (
        (
            *(each.name, each.role, ", ".join(each.fabrics) or "all", each.state),
            *(f"{each.revoked_at or each.expires_at:%Y-%m-%d %H:%M}", each.created_by),
        )
        for each in tokens
    )
    view = table(("Name", "Role", "Fabrics", "State", "Until (UTC)", "Created by"), rows)
    none = "There are no tokens. Run `rollout token create`."
    common.report(as_json, {"tokens": common.as_documents(tokens)}, view if tokens else none)


@token_app.command()
def revoke(
    context: typer.Context,
    name: str,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Stop a token from working, at once. It also signs its browsers out."""
    token = common.site_of(context).tokens.revoke(name, reason=reason)
    common.report(as_json, token, f"{name}'s token is revoked.")
