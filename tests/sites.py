"""A site for tests: the emulator in a thread, and the real commands in a home of their own."""

import asyncio
import io
import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml
from aiohttp import web

from clusters.coupling import Coupling
from rollout.cli.main import main
from rollout.emulator.faults import Fault, SwitchFault
from rollout.emulator.files import write_files
from rollout.emulator.layout import lay_out
from rollout.emulator.site import EmulatedSite
from rollout.files.home import Home
from workflows.discovery import running_server

from apis import Detour
from forking import forked

# Nine trays, of which it can spare one, and two switches: a real pod's logic at a third the cost.
SMALL_PLATFORM = "extends: clemente\ncompute_trays: 9\ngpus_per_tray: 8\nswitch_trays: 2\n"
ONE_TRAY = "extends: clemente\ncompute_trays: 1\nswitch_trays: 0\ngpus_needed: 4\n"
# Add it to a profile where the test holds a step up, so that no deadline ends the step first.
PATIENT = "deadlines: {drain: 3d, write: 3d, restart: 3d}\n"

# At this speed a real second is 25 minutes, so the budget is off unless a test is about it.
SPEED = 1500
# `repair` and a late `pod retry` have the default budget of two hours, which is 24 s at this speed.
REPAIR_SPEED = 300
POLICY = {
    "waves": ["100%"],
    "stage_while_running": True,
    "max_wait": "100d",
    "budget": {"p90": "100d"},
    "limits": {"pods_out": "100%", "pods_staging": "100%"},
    "training": {"spare_reserve": 0},
    "canary": {"soak": "0s"},
}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class _Watched(io.StringIO):
    def __init__(self, on_write):
        super().__init__()
        self._on_write = on_write

    def write(self, text):
        if text:
            self._on_write()
        return super().write(text)


def rollout(home, *arguments, typed="", on_err=lambda: None):
    """`on_err` is called whenever the command writes to stderr."""
    out, err = io.StringIO(), _Watched(on_err)
    code = 0
    where = (
        Detour.current.for_command(Path(home), arguments) if Detour.current else nullcontext(home)
    )
    with (
        where as home,
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch("sys.stdin", io.StringIO(typed)),
    ):
        try:
            main([*map(str, arguments), "--home", str(home)])
        except SystemExit as stopped:
            code = stopped.code
    return Result(code, out.getvalue(), err.getvalue())


def until(condition, timeout=90):
    gives_up = time.monotonic() + timeout
    while (began := time.monotonic()) and not (found := condition()):
        assert began < gives_up, "it never happened"
        # A condition that runs a command must leave the processor to what it waits for.
        time.sleep(min(max(4 * (time.monotonic() - began), 0.02), 0.4))
    return found


@contextmanager
def background_loop():
    """Yields a function that runs a coroutine on another thread's loop."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Site(ExitStack):
    def __init__(
        self,
        path,
        pods,
        jobs=(),
        faults=None,
        platform="small",
        speed=SPEED,
        profile=SMALL_PLATFORM,
        fabrics=1,
        image_bytes=2048,
        **options,
    ):
        super().__init__()
        self.path = path
        (path / "platforms").mkdir(parents=True)
        (path / "platforms" / "small.yaml").write_text(profile)
        specs = lay_out(pods, [Home(path).platforms[platform]], fabrics)
        self.emulated = EmulatedSite(specs, speed, **{"random_faults": False} | options)
        self.devices, self.scheduler = self.emulated.devices, self.emulated.scheduler
        self.switches = self.emulated.switches
        for device, fault in (faults or {}).items():
            if device in self.switches:
                self.switches[device].add_fault(SwitchFault(fault))
            else:
                self.devices[device].add_fault(Fault(fault))
        for job in jobs:
            self.scheduler.submit(job)
        self._run = self.enter_context(background_loop())
        serving = self.emulated.serving()
        self._run(serving.__aenter__())
        self.callback(lambda: self._run(serving.__aexit__(None, None, None)))
        self.files = write_files(self.emulated, Home(path), image_bytes)

    def couple(self, cluster, **settings):
        """Put it under a real scheduler."""

        async def begin():
            return asyncio.create_task(Coupling(self.emulated, cluster).run())

        task = self._run(begin())
        self.callback(lambda: self.do(task.cancel))
        self.configure(scheduler=settings)
        return self

    def do(self, change):
        """Read or change the emulator, on its own thread."""

        async def now():
            self.emulated.world.timeline.catch_up()
            return change()

        return self._run(now())

    @property
    def record(self):
        return self.do(lambda: json.loads(json.dumps(self.emulated.report())))

    @contextmanager
    def time_stopped(self):
        """No write ends, and no replica stops, until the block does."""
        timeline = self.emulated.world.timeline
        timeline.catch_up = lambda: None
        try:
            yield
        finally:
            del timeline.catch_up

    @contextmanager
    def bmcs_cut_off(self, *names):
        """These BMCs, or all, can't be reached until the block ends."""
        self.do(lambda: self.emulated.cut_off(names or self.devices))
        try:
            yield
        finally:
            self.do(lambda: self.emulated.cut_off(names or self.devices, False))

    def status(self, rollout_id):
        return self.ok("status", rollout_id)

    def stop_server(self):
        """Kill `rollout serve`, and wait until its Temporal has gone too."""
        address = running_server(Home(self.path)).address
        self.server.kill()
        self.server.join()

        def is_gone():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2])))

        until(is_gone)

    @contextmanager
    def restarts_held(self, *names):
        """These devices, or all, stay in a power cycle until the block ends. Yields those due."""
        due, is_over = [], threading.Event()

        def hold(device, finish):
            device._finish_cycle = lambda: finish() if is_over.is_set() else due.append(device)

        def let_go():
            is_over.set()
            for device in due:
                device._finish_cycle()

        for name in names or self.devices:
            hold(self.devices[name], self.devices[name]._finish_cycle)
        try:
            yield due
        finally:
            self.do(let_go)

    def __call__(self, *arguments, **options):
        return rollout(self.path, *arguments, **options)

    def ok(self, *arguments):
        result = self(*arguments, "--json")
        assert result.code == 0, result
        return result.json

    def load(self):
        self.ok("inventory", "import", self.files.inventory)
        self.ok("bundle", "add", self.files.bundle)
        return self

    def load_both(self):
        """With the firmware that the fleet runs, so that there is a way back."""
        self.ok("bundle", "add", self.files.earlier_bundle)
        self.load().ok("inventory", "scan")
        return self

    def standing(self, bundle=None):
        return self.ok("bundle", "show", bundle or self.files.bundle_name)["status"]

    def spawn(self, *arguments):
        log = self.path / f"{arguments[0]}.log"
        child, said = self.enter_context(forked(["--home", str(self.path), *arguments], log))
        assert said.startswith(b"ready"), log.read_text()
        return child

    def serve(self):
        self.server = self.spawn("serve", "--port=0", "--ui-port=0")
        return self

    def policy(self, **settings):
        policy = POLICY | {
            key: POLICY[key] | value if isinstance(POLICY.get(key), dict) else value
            for key, value in settings.items()
        }
        (self.path / "policy.yaml").write_text(yaml.safe_dump(policy))
        return self.path / "policy.yaml"

    def plan(self, *arguments, bundle=None, **settings):
        name = bundle or self.files.bundle_name
        return self.ok("plan", name, "--policy", self.policy(**settings), *arguments)

    def start(self, *arguments, **settings):
        return self.ok("start", self.plan(*arguments, **settings)["id"], "--yes", "--over-budget")[
            "id"
        ]

    def wait(self, rollout_id):
        return self("status", rollout_id, "--wait", "--json")

    def roll_out(self, *arguments, **settings):
        return self.wait(self.start(*arguments, **settings))

    def configure(self, **settings):
        """Change site.yaml."""
        self.edit(self.path / "site.yaml", lambda document: document.update(settings))

    def edit(self, path, change):
        document = yaml.safe_load(path.read_text())
        change(document)
        path.write_text(yaml.safe_dump(document))

    def events(self, rollout_id, *names):
        events = self.ok("events", rollout_id, *["--all"] * bool(names))["events"]
        return [event for event in events if not names or event["event"] in names]

    def assert_clean(self, left_behind=(), held=None):
        """By the emulator's own record, and by the audit of each rollout."""
        record = self.record
        assert record["violations"] == []
        assert sorted(record["off_target"]) == sorted(left_behind)
        assert sorted(record["holds"]) == sorted(left_behind if held is None else held)
        assert record["replicas_down"] == []
        for each in self.ok("list")["rollouts"]:
            assert self("audit", each["id"], "--json").json["violations"] == []

    def assert_as_it_was(self, but=()):
        """Every device is up on the old release, with nothing armed."""
        self.assert_clean(self.devices, held=but)
        changed = self.do(
            lambda: [
                n for n, d in self.devices.items() if d.upgraded or d.armed_parts() or not d.booted
            ]
        )
        assert sorted(changed) == sorted(but)

    def devices_of(self, *pods):
        return [name for name, device in self.devices.items() if device.pod.name in pods]


@contextmanager
def web_server(handle):
    """Yields its URL."""
    with background_loop() as run:

        async def start():
            runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            return runner

        runner = run(start())
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            run(runner.cleanup())


def states(result):
    return {name: pod["state"] for name, pod in result.json["pods"].items()}
