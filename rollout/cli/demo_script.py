"""Runs the demo: types a user's commands against an emulated site, and checks the result."""

import asyncio
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rollout.cli import common
from rollout.cli.api import missing_for_api
from rollout.cli.wait import progress_display
from rollout.connection import connect
from rollout.emulator.files import SiteFiles
from rollout.files.home import Home
from rollout.model.documents.tokens import NewToken
from rollout.model.errors import InputError
from rollout.model.plan import Plan
from rollout.model.states import RolloutState
from rollout.model.status import Status
from rollout.model.text import count
from rollout.processes import child_process
from rollout.report.status import status_view
from workflows.links import rollout_link
from workflows.worker.binary import temporal_binary

_OPENING = (
    "This demo upgrades the firmware of {pods} emulated GPU pods while two training jobs run on "
    "them.\nIt runs the commands that you would type, and takes about a minute and a half.\n"
)
# Speed magnifies our own overhead too: on two cores, this adds about ten simulated minutes a pod.
_SPEED, _PODS_AT_THAT_SPEED = 250, 16


class _Demo:
    def __init__(self, home: Home) -> None:
        self.home = home

    def _echo(self, *arguments: object) -> list[str]:
        words = [str(argument) for argument in arguments]
        typed = shlex.join(word.replace(f"{self.home.path}/", "") for word in words)
        common.show(f"$ rollout {typed}", stderr=True)
        return ["--home", str(self.home.path), *words]

    def run(self, *arguments: object) -> Any:
        from rollout.cli.main import app

        with redirect_stdout(io.StringIO()) as output:
            code = app([*self._echo(*arguments), "--json"], standalone_mode=False)
        if code:
            raise InputError(f"That exited with {code}: {output.getvalue()[:500].strip()}")
        return json.loads(output.getvalue())

    @contextmanager
    def serving(self, *arguments: object) -> Iterator[Callable[[], str]]:
        """Start a server, and yield a way to wait for the line that says it is ready."""
        log = self.home.path / f"{arguments[0]}.log"
        command = [sys.executable, "-m", "rollout", *self._echo(*arguments)]

        def until_ready() -> str:
            said = child.stdout.readline().decode() if child.stdout else ""
            if not said.startswith("ready"):
                child.wait()
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise InputError(f"rollout {arguments[0]}: {last.removeprefix('error: ')}")
            return said

        with log.open("wb") as errors, child_process(command, subprocess.PIPE, errors) as child:
            yield until_ready


def run_demo(pods: int, keep: bool, as_json: bool) -> bool:
    """Run the demo, and return whether it went as scripted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The user's own settings could point the demo at a real database or scheduler.
    for name in [name for name in os.environ if name.upper().startswith("ROLLOUT_")]:
        del os.environ[name]
    with ExitStack() as stack:
        home = Home(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollout-demo-"))))
        demo = _Demo(home)
        common.show(_OPENING.format(pods=pods), stderr=True)
        speed = min(_SPEED, _SPEED * _PODS_AT_THAT_SPEED // pods)
        site = ("--pods", pods, "--speed", speed, "--no-random-faults")
        until_site_is_up = stack.enter_context(demo.serving("emulate", *site))
        asyncio.run(temporal_binary(on_fetch=_say_fetching))  # here, so that the user sees it
        until_site_is_up()
        until_server_is_up = stack.enter_context(demo.serving("serve"))
        files = SiteFiles.of(home)
        demo.run("inventory", "import", files.inventory)
        demo.run("inventory", "scan")
        demo.run("bundle", "add", files.earlier_bundle)  # what the pods run, for a rollback
        demo.run("bundle", "add", files.bundle)
        plan = Plan.model_validate(demo.run("plan", files.bundle_name, "--policy", files.policy))
        until_server_is_up()
        page = _serve_page(demo, stack) if keep else ""
        demo.run("start", plan.id, "--yes")
        web_ui = _web_ui(home, plan.id)
        common.show(f"{page}Watch it in Temporal: {web_ui}\n", stderr=True)

        service = stack.enter_context(connect(home.path))
        with progress_display() as show:
            status = service.rollouts.wait(plan.id, on_status=show)
        events = common.as_documents(service.rollouts.events(plan.id))
        moves = {event["move"] for event in events if event["event"] == "replica_stop"}
        record = _emulators_record(home)
        surprises = _surprises(status, record, moves)
        if as_json:
            common.print_json({"status": status.model_dump(mode="json"), "site": record})
        else:
            _show_ending(status, record, web_ui, keep)
        for surprise in surprises:
            common.show(f"Not as scripted: {surprise}", stderr=True)
        if keep:
            common.show(
                f"\n{page}The servers are up until Ctrl-C. Try: rollout --home {home.path} list",
                stderr=True,
            )
            with suppress(KeyboardInterrupt):
                signal.pause()
    return not surprises


def _serve_page(demo: _Demo, stack: ExitStack) -> str:
    """Start the API, and return a line with a link that signs a browser in to its page."""
    if missing_for_api():
        return "For the live page, run pip install '.[api]' and try again.\n"
    from rollout.http.sessions import sign_in_link

    until_ready = stack.enter_context(demo.serving("api", "--port", 0))
    token = NewToken.model_validate(demo.run("token", "create", "demo", "--role", "viewer"))
    return f"The live page: {sign_in_link(demo.home, until_ready().split()[-1], token)}\n"


def _say_fetching() -> None:
    common.show("Fetching the Temporal server. This happens only once.", stderr=True)


def _web_ui(home: Home, rollout_id: str) -> str:
    link = rollout_link(home, rollout_id)
    if link is None:
        raise InputError("The demo's Temporal server has stopped. Run the demo again.")
    return link


def _emulators_record(home: Home) -> dict[str, Any]:
    with closing(HTTPConnection(urlsplit(home.scheduler.url or "").netloc, timeout=30)) as emulator:
        emulator.request("GET", "/record")
        return dict(json.load(emulator.getresponse()))


def _surprises(status: Status, record: dict[str, Any], moves: set[str]) -> list[str]:
    """List where the result differs from the script, by our record and by the emulator's."""
    left_behind = [device for pod in status.pods.values() for device in pod.failed_devices]
    expectations = {
        "the rollout's state": (status.state, RolloutState.COMPLETE),
        "the moves made": (sorted(moves), ["rotate", "swap"]),
        "the devices left behind": (left_behind, []),
        "the devices off target": (record["off_target"], []),
        "the nodes still held": (list(record["holds"]), []),
        "the replicas still down": (record["replicas_down"], []),
        "the violations": (record["violations"], []),
    }
    return [
        f"{what}: {got}, not {wanted}"
        for what, (got, wanted) in expectations.items()
        if got != wanted
    ]


def _show_ending(status: Status, record: dict[str, Any], web_ui: str, keep: bool) -> None:
    common.show("")
    common.show(status_view(status))
    common.show("")
    on_target = f"{record['devices_on_target']} of {record['devices']} devices on target"
    common.show(
        f"The emulator's own record: {on_target}, {count(len(record['violations']), 'violation')}."
    )
    common.show(f"Temporal web UI: {web_ui}")
    if not keep:
        common.show("The servers stop now. `rollout demo --keep` leaves them up to look at.")
