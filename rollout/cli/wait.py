"""Shows a rollout's status, and its progress while a command waits for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import typer

from rollout.cli import common
from rollout.cli.common import ExitCode
from rollout.model.errors import FailedError, Unauthenticated
from rollout.model.states import RolloutState
from rollout.model.text import printable

if TYPE_CHECKING:
    from rollout.model.status import Status
    from rollout.service.calling import Blocking
    from rollout.service.site import Site

_EXIT_CODES = {
    RolloutState.COMPLETE: ExitCode.DONE,
    RolloutState.ABORTED: ExitCode.FAILED,
    RolloutState.ROLLED_BACK: ExitCode.FAILED,
    RolloutState.PAUSED: ExitCode.PAUSED,
    RolloutState.PARTIAL: ExitCode.LEFT_BEHIND,
}


def exit_code(status: "Status") -> ExitCode:
    return _EXIT_CODES[status.state]


def worst_exit_code(statuses: "Sequence[Status]") -> ExitCode:
    """Return the code of the worst outcome: a failure, then a pause, then pods left behind."""
    return min(filter(None, map(exit_code, statuses)), default=ExitCode.DONE)


def wait_for_all(site: "Site[Blocking]", rollout_ids: Sequence[str]) -> "list[Status]":
    with progress_display() as show:
        return [_wait(site, each, show) for each in rollout_ids]


def _wait(
    site: "Site[Blocking]",
    rollout_id: str,
    show: Callable[["Status"], None],
    through_pauses: bool = False,
) -> "Status":
    has_begun = False

    def on_status(status: "Status") -> None:
        nonlocal has_begun
        has_begun = True
        show(status)

    try:
        return site.rollouts.wait(rollout_id, through_pauses=through_pauses, on_status=on_status)
    except Unauthenticated as error:
        if not has_begun:
            raise
        # Exit code 2 would tell a script that nothing had been changed.
        raise FailedError(f"{error} {rollout_id} itself is not affected.") from None


def report_status(status: "Status", as_json: bool) -> None:
    from rollout.report.status import status_view

    if as_json:
        common.print_json(status.model_dump(mode="json"))
    else:
        common.show(status_view(status))


def finish(site: "Site[Blocking]", status: "Status", wait: bool, as_json: bool) -> None:
    """End a command that has changed a rollout: show its status, after waiting if asked to."""
    if wait:
        follow_and_report(site, status.id, as_json)
    report_status(status, as_json)


def follow_and_report(
    site: "Site[Blocking]", rollout_id: str, as_json: bool, watching: bool = False
) -> NoReturn:
    """Wait for a rollout, print its status, and exit with the code for its outcome.

    With `watching`, keep waiting through pauses, and show progress on stdout unless JSON is going
    there.
    """
    with progress_display(watching, stderr=as_json or not watching) as show:
        status = _wait(site, rollout_id, show, through_pauses=watching)
        if watching:
            show(status)  # a log of changes would otherwise lack the last
    report_status(status, as_json)
    raise typer.Exit(exit_code(status))


@contextmanager
def progress_display(
    watching: bool = False, stderr: bool = True
) -> Iterator[Callable[["Status"], None]]:
    """Yield a function that shows a status: live on a terminal, or else a line for each change."""
    from rich.live import Live

    from rollout.clock import utc_now
    from rollout.report.status import progress_line, steady_lines, watch_view

    console = common.console(stderr)
    printed: set[str] = set()

    def print_changes(status: "Status") -> None:
        nonlocal printed
        lines = steady_lines(status) if watching else [printable(progress_line(status))]
        stamp = f"{utc_now():%H:%M:%S}  " if watching else ""
        for line in lines:
            if line not in printed:
                print(stamp + line, file=console.file, flush=True)
        printed = set(lines)

    if console.file.isatty() and not console.is_dumb_terminal:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            yield lambda status: live.update(watch_view(status), refresh=True)
    else:
        yield print_changes
