"""Following a rollout until it comes to rest."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import typer
from rich.live import Live
from sqlalchemy.exc import OperationalError

from rollout.cli import common
from rollout.cli.common import ExitCode
from rollout.clock import utc_now
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.errors import FailedError, InputError
from rollout.model.states import RolloutState
from rollout.model.status import Status
from rollout.model.text import printable
from rollout.queries.status import rollout_status
from rollout.report.status import progress_line, status_view, steady_lines, watch_view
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


def read_status(database: Database, rollout_id: str, with_phases: bool = True) -> Status:
    with database.read() as session:
        return rollout_status(session, rollout_id, with_phases)


def report_status(status: Status, as_json: bool) -> None:
    if as_json:
        common.print_json(status.model_dump(mode="json"))
    else:
        common.show(status_view(status))


def follow_and_report(
    home: Home, database: Database, rollout_id: str, as_json: bool, watching: bool = False
) -> NoReturn:
    """Watching goes on through pauses, and has stdout unless the JSON needs it."""
    status = follow(home, database, rollout_id, watching, stderr=as_json or not watching)
    report_status(status, as_json)
    raise typer.Exit(exit_code(status))


def follow(
    home: Home, database: Database, rollout_id: str, watching: bool = False, stderr: bool = True
) -> Status:
    """A live view on a terminal, and otherwise a line for each change."""
    console = common.console(stderr)
    poll = partial(_poll, home, database, rollout_id, watching)
    if console.file.isatty() and not console.is_dumb_terminal:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            return poll(lambda status: live.update(watch_view(status), refresh=True))
    said: set[str] = set()

    def print_changes(status: Status) -> None:
        nonlocal said
        lines = steady_lines(status) if watching else [printable(progress_line(status))]
        stamp = f"{utc_now():%H:%M:%S}  " if watching else ""
        for line in lines:
            if line not in said:
                print(stamp + line, file=console.file, flush=True)
        said = set(lines)

    return poll(print_changes)


def _read_with_retries(database: Database, rollout_id: str) -> Status:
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
        status = _read_with_retries(database, rollout_id)
        if status.state.ended or (status.at_rest and not through_pauses):
            if through_pauses:
                show(status)  # a log of changes would otherwise lack the last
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
