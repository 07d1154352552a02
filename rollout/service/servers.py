"""Runs a worker, with or without the embedded Temporal, until it is stopped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import uvloop

from rollout.db.database import Database
from rollout.files.home import Home
from rollout.inventory.devices import check_fabrics
from rollout.model.errors import FailedError, Invalid
from rollout.service.context import Context
from rollout.service.resource import public_errors
from rollout.service.roles import Principal
from workflows.worker.metrics import serving_metrics
from workflows.worker.run import serve_embedded, serve_worker


def serve(
    home: Home,
    port: int | None,
    ui_port: int | None,
    metrics: str | None,
    on_ready: Callable[[str], None],
) -> None:
    """Run the embedded Temporal with its web UI, and a worker."""
    if home.site.temporal.address:
        raise Invalid(
            f"{home.site_file}: temporal.address names another server. "
            "Run `rollout worker`, or remove that setting."
        )
    with _database_of(home) as database, serving_metrics(database, metrics):
        was_stopped = uvloop.run(serve_embedded(home, database, port, ui_port, on_ready))
    if not was_stopped:
        raise FailedError(f"The Temporal server died. See {home.temporal / 'server.log'}.")


def work(
    home: Home, fabrics: Sequence[str], metrics: str | None, on_ready: Callable[[str], None]
) -> None:
    """Run a worker for the Temporal that `site.yaml` names. With no `fabrics`, it serves all."""
    with _database_of(home) as database:
        with database.read() as session:
            check_fabrics(session, fabrics)
        with serving_metrics(database, metrics):
            uvloop.run(serve_worker(home, database, fabrics, on_ready))


@contextmanager
def _database_of(home: Home) -> Iterator[Database]:
    with public_errors(), closing(Context(home, Principal.local())) as context:
        yield context.database
