"""Following a rollout until it comes to rest."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import typer
from rich.live import Live
from sqlalchemy.exc import OperationalError

from rollout.cli import common
from rollout.cli.common import ExitCode
from rollout.files.home import Home
from rollout.inventory.database import Database
from rollout.inventory.status import rollout_status
from rollout.model.errors import FailedError, InputError
from rollout.model.states import RolloutState
from rollout.model.status import Status
from rollout.model.text import printable
from rollout.report.status import progress_line, status_view
from workflows.discovery import running_server

_SHORTEST_REST = 0.25
# Reading a large rollout's status takes a while, and should leave the database mostly alone.
_REST_PER_READ = 20
_SERVER_MAY_RESTART_FOR = 30.0

_EXIT_CODES = {
    RolloutState.COMPLETE: ExitCode.DONE,
    RolloutState.ABORTED: ExitCode.FAILED,
    RolloutState.ROLLED_BACK: ExitCode.FAILED,
    RolloutState.PAUSED: ExitCode.PAUSED,
    RolloutState.PARTIAL: ExitCode.LEFT_BEHIND,
}


def exit_code(status: Status) -> ExitCode:
    return _EXIT_CODES[status.state]


def read_status(database: Database, rollout_id: str) -> Status:
    with database.read() as session:
        return rollout_status(session, rollout_id)


def report_status(status: Status, as_json: bool) -> None:
    common.report(as_json, status.model_dump(mode="json"), status_view(status))


def follow_and_report(
    home: Home, database: Database, rollout_id: str, as_json: bool, through_pauses: bool = False
) -> NoReturn:
    status = follow(home, database, rollout_id, through_pauses)
    report_status(status, as_json)
    raise typer.Exit(exit_code(status))


def follow(home: Home, database: Database, rollout_id: str, through_pauses: bool = False) -> Status:
    """Progress goes to stderr: a live view on a terminal, and otherwise a line for each change."""
    if sys.stderr.isatty():
        with Live(console=common.console(stderr=True), transient=True, auto_refresh=False) as live:
            return _poll(
                home,
                database,
                rollout_id,
                through_pauses,
                lambda status: live.update(status_view(status), refresh=True),
            )
    last = None

    def print_change(status: Status) -> None:
        nonlocal last
        if (line := printable(progress_line(status))) != last:
            print(last := line, file=sys.stderr, flush=True)

    return _poll(home, database, rollout_id, through_pauses, print_change)


def _read_patiently(database: Database, rollout_id: str) -> Status:
    gives_up = time.monotonic() + _SERVER_MAY_RESTART_FOR
    while time.monotonic() < gives_up:
        with suppress(OperationalError):
            return read_status(database, rollout_id)
        time.sleep(1)
    return read_status(database, rollout_id)


def _poll(
    home: Home,
    database: Database,
    rollout_id: str,
    through_pauses: bool,
    show: Callable[[Status], None],
) -> Status:
    gives_up = None
    while True:
        began = time.monotonic()
        status = _read_patiently(database, rollout_id)
        if status.state.ended or (status.at_rest and not through_pauses):
            return status
        if home.site.temporal.address or running_server(home):
            gives_up = began + _SERVER_MAY_RESTART_FOR
        elif gives_up is None or began >= gives_up:
            raise (InputError if gives_up is None else FailedError)(
                f"No server is running in {home.path}, so {rollout_id} can't go on. "
                "Start one with `rollout serve`."
            )
        show(status)
        time.sleep(max((time.monotonic() - began) * _REST_PER_READ, _SHORTEST_REST))
