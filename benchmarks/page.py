"""The live page in Chromium on `frontier`, with a rollout that is nine tenths done.

python -m benchmarks.page

No device is needed to read a rollout, so its forecast is written to SQL as if it had happened.
"""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import Any
from urllib.request import Request, urlopen

from playwright.sync_api import Page, sync_playwright
from sqlalchemy import insert, literal, select, update
from sqlalchemy.orm import Session

from benchmarks import scenarios
from benchmarks.evidence import record_a_scan
from benchmarks.harness import Bench, Targets
from benchmarks.planning import load
from rollout.clock import Clock, utc_now
from rollout.control.operations import lifecycle
from rollout.control.plans.plans import find_plan
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.tables import (
    BundleRow,
    ComponentRow,
    DeviceResultRow,
    DeviceRow,
    EventRow,
    FirmwareChangeRow,
    PhaseResultRow,
    PlanRow,
    PodRow,
    WorkerRow,
)
from rollout.files.home import Home
from rollout.model.plan import Draw
from rollout.model.platform import Kind
from rollout.model.progress import Progress
from rollout.model.states import Phase, PodStep
from rollout.processes import child_process

_DONE = 0.9  # the report grows as a rollout goes on, so it is measured near the end
_LOADS = 5
_TABS = 20
_FORGOTTEN_AFTER = 5.5  # seconds; by then the server has dropped what it read
# The pages only link to Temporal, so none is started.
_SITE = "temporal: {address: 'temporal.invalid:7233', ui: 'http://temporal.invalid'}\n"


def play_forecast(session: Session, plan_id: str) -> None:
    """Start a plan, and write the rows that its workers would have written so far."""
    lifecycle.start(session, find_plan(session, plan_id), Clock(), Operator("ada"))
    rollout = RolloutRecord(session, plan_id)
    draw = Draw.model_validate(session.get_one(PlanRow, plan_id).draw)
    returns = [event["t"] for event in draw.events if event["event"] == "pod_back"]
    now = returns[int(len(returns) * _DONE)]
    rollout.row.started_at = utc_now() - timedelta(seconds=now)
    tomorrow = utc_now() + timedelta(days=1)  # so that it doesn't look stalled
    rollout.row.wave, rollout.row.due_at = rollout.row.waves, tomorrow
    session.add(WorkerRow(id="worker", fabrics=[], seen_at=tomorrow))
    pods = {row.pod: row for row in rollout.pods()}
    for event in (event for event in draw.events if event["t"] <= now):
        at, name = rollout.instant(event["t"]), event["event"]
        details = {key: value for key, value in event.items() if key not in ("t", "event")}
        session.add(EventRow(rollout=plan_id, at=at, name=name, details=details))
        if name == "pod_out":
            rollout.force_step(pods[event["pod"]], PodStep.OUT)
            pods[event["pod"]].out_at, pods[event["pod"]].phase = at, Phase.FLASH
        elif name == "pod_back":
            rollout.force_step(pods[event["pod"]], PodStep.UPGRADED)
            pods[event["pod"]].back_at = at
            session.add_all(_phases(plan_id, event["pod"], draw, at))
    _upgrade_devices(rollout, [name for name, pod in pods.items() if pod.back_at])


def _phases(plan_id: str, pod: str, draw: Draw, at: datetime) -> list[PhaseResultRow]:
    return [
        PhaseResultRow(
            rollout=plan_id, pod=pod, phase=phase, started_at=at - timedelta(0, took), ended_at=at
        )
        for phase, took in draw.phase_seconds.items()
    ]


def _upgrade_devices(rollout: RolloutRecord, pods: list[str]) -> None:
    session, bundle, part = rollout.session, rollout.row.bundle, ComponentRow
    session.execute(update(PodRow).where(PodRow.name.in_(pods)).values(layers=[bundle]))
    devices = select(DeviceRow.name).where(DeviceRow.pod.in_(pods))
    # A finished device's journal entry is a few kilobytes.
    progress = Progress(kind=Kind.COMPUTE, needed=["x" * 2000]).model_dump(mode="json")
    results: list[dict[str, Any]] = [
        {"rollout": rollout.id, "pod": pod, "device": name, "progress": progress}
        for name, pod in session.execute(devices.add_columns(DeviceRow.pod))
    ]
    session.execute(insert(DeviceResultRow), results)
    seen_at = literal(rollout.now, FirmwareChangeRow.seen_at.type)
    columns = ("device", "component", "previous", "version", "seen_at", "rollout")
    for image in session.get_one(BundleRow, bundle).manifest["images"]:
        of_kind = devices.where(DeviceRow.kind == image["kind"])
        for name, (version, *_) in image["expect"].items():
            changed = (part.device.in_(of_kind), part.name == name, part.version != version)
            seen = (part.device, part.name, part.version, literal(version), seen_at)
            rows = select(*seen, literal(rollout.id)).where(*changed)
            session.execute(insert(FirmwareChangeRow).from_select(columns, rows))
            session.execute(update(part).where(*changed).values(version=version))


def prepare(bench: Bench) -> str:
    """Make the site, and return its rollout's id."""
    load(bench, scenarios.frontier())
    database = Database.open(Home(bench.path).database_url)
    record_a_scan(database)
    bench.run("target", "set", "reference")
    files = ("--jobs", bench.path / "jobs.yaml", "--policy", bench.path / "policy.yaml")
    plan_id: str = bench.run("plan", "reference", *files).result["id"]
    with database.write() as session:
        play_forecast(session, plan_id)
    (bench.path / "site.yaml").write_text(_SITE)
    return plan_id


def _serve(bench: Bench) -> str:
    """Start the API, and return its address."""
    command = [sys.executable, "-m", "rollout", "--home", str(bench.path), "api", "--port=0"]
    log = bench.enter_context((bench.path / "api.log").open("ab"))
    server = bench.enter_context(child_process(command, subprocess.PIPE, log))
    assert server.stdout
    return str(server.stdout.readline().decode().split()[-1])


def _seconds_to_load(page: Page, address: str) -> float:
    """Time a page from the request until the browser has drawn it."""
    page.goto("about:blank")
    began = time.monotonic()
    page.goto(address)
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    seconds = time.monotonic() - began
    assert page.locator("#verdict.well").count() == 1, page.inner_text("body")[:500]
    page.goto("about:blank")  # or else its own updates would keep the server's copy fresh
    return round(seconds, 2)


def _seconds_for_many(address: str, headers: dict[str, str]) -> float:
    def fetch(_: int) -> None:
        with urlopen(Request(address, headers=headers)) as reply:
            reply.read()

    began = time.monotonic()
    with ThreadPoolExecutor(_TABS) as threads:
        list(threads.map(fetch, range(_TABS)))
    return round(time.monotonic() - began, 2)


def measure(bench: Bench, rollout_id: str, targets: Targets) -> None:
    token = bench.run("token", "create", "benchmark", "--role", "viewer").result["token"]
    server, headers = _serve(bench), {"Authorization": f"Bearer {token}"}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(extra_http_headers=headers)
        for name, path in (("fleet", "/"), ("rollout", f"/rollouts/{rollout_id}")):
            cold, warm = [], []
            for _ in range(_LOADS):
                cold.append(_seconds_to_load(page, server + path))
                warm.append(_seconds_to_load(page, server + path))
                time.sleep(_FORGOTTEN_AFTER)
            targets.at_most(f"{name}: seconds when read afresh, the worst of {cold}", max(cold), 2)
            targets.at_most(f"{name}: seconds when just read, the worst of {warm}", max(warm), 2)
            many = _seconds_for_many(server + path, headers)
            targets.at_most(f"{name}: seconds to answer {_TABS} requests at once", many, 2)


def main() -> None:
    targets = Targets()
    with Bench() as bench:
        measure(bench, prepare(bench), targets)
    targets.exit()


if __name__ == "__main__":
    main()
