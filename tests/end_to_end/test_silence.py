"""Someone notices when nothing drives a rollout, and the brakes work when all else is broken."""

import asyncio
import shutil
import subprocess
from contextlib import contextmanager
from urllib.request import urlopen

import pytest
from aiohttp import web
from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client

from benchmarks import histories
from clusters.temporal import Temporal
from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.plans.plans import find_plan
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.processes import free_port
from workflows.client import connect, wake
from workflows.contracts import RolloutRef

from fleets import job
from sites import ONE_TRAY, PATIENT, Site, rollout, until, web_server

pytestmark = pytest.mark.slow


def with_temporal(site, ask):
    async def run():
        return await ask(await connect(Home(site.path)))

    return asyncio.run(run())


def listen(site, url=None):
    """Returns the list to which a webhook's events are added."""
    heard = []

    async def hook(request):
        heard.append(await request.json() | {"host": request.host})
        return web.Response()

    site.listener = site.enter_context(web_server(hook))
    site.configure(webhooks={"ops": {"url": url or site.listener}})
    return heard


@contextmanager
def with_a_replica_down(make_site):
    big = job("big", "pod-01", "pod-02", min_replicas=1)
    site = make_site(2, [big], profile=ONE_TRAY + PATIENT).load()
    site.heard = listen(site)
    with site.serve().restarts_held() as restarts:
        site.id = site.start()
        until(lambda: site.do(lambda: restarts))
        yield site


def test_a_worker_revives_a_rollout_whose_workflow_was_terminated(make_site):
    with with_a_replica_down(make_site) as site:
        with_temporal(site, lambda c: c.get_workflow_handle(f"rollout-{site.id}").terminate())
    assert site.wait(site.id).code == 0
    assert len(site.events(site.id, "stalled", "revived")) == 2
    until(lambda: "stalled" in [each["event"] for each in site.heard])
    site.assert_clean()


def test_with_temporals_data_lost_it_is_said_to_be_stalled_and_then_goes_on(make_site):
    with with_a_replica_down(make_site) as site:
        site.stop_server()
        shutil.rmtree(site.path / "temporal")
    status = site.status(site.id)
    assert (bool(status["stalled"]), status["hours_left"]) == (True, None)
    assert (status["next"], site("doctor").code) == (["rollout serve"], 1)
    assert site.serve().wait(site.id).code == 0
    site.assert_clean()


def test_a_start_that_died_before_its_wake_is_taken_up(make_site):
    site = make_site(1, profile=ONE_TRAY).load().serve()
    plan_id = site.plan()["id"]
    with Database.open(Home(site.path).database_url).write() as session:
        lifecycle.start(session, find_plan(session, plan_id), Clock(1500), Operator("ada"))
    assert site.wait(plan_id).code == 0


def test_it_says_when_there_is_no_worker_or_none_for_a_fabric(make_site):
    site = make_site(2, profile=ONE_TRAY, fabrics=2).load()
    site.configure(temporal={"address": site.enter_context(Temporal()).address})
    rollout_id = site.start()
    assert site.status(rollout_id)["stalled"] == "no worker is running"
    assert f"nothing drives {rollout_id}" in site("doctor").out

    site.spawn("worker", "--fabric=hall-1", f"--metrics={(port := free_port())}")
    until(lambda: "no worker serves the fabric hall-2" in site.status(rollout_id)["reason"])
    assert site.events(rollout_id, "pod_preparing", "pod_out") == []
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    gauges = {line.partition("{")[0]: line.rpartition(" ")[2] for line in lines}
    assert (gauges["rollout_site_fault"], gauges["rollout_stalled"]) == ("1.0", "0.0")
    site.spawn("worker", "--fabric=hall-2")
    assert site.wait(rollout_id).code == 0
    site.assert_clean()


@pytest.mark.parametrize("mistake", ["shceduler: {}\n", "hooks: [unclosed\n"])
def test_a_mistake_in_site_yaml_stops_neither_the_worker_nor_the_brakes(make_site, mistake):
    with with_a_replica_down(make_site) as site:
        settings = (site.path / "site.yaml").read_text()
        (site.path / "site.yaml").write_text(settings + mistake)
        until(lambda: "keeps its last good settings" in site.status(site.id)["reason"])
        assert site.ok("pause", site.id)["state"] == "paused"
    assert site.wait(site.id).code == 3
    assert (site.record["powered_off"], site.record["replicas_down"]) == ([], [])
    assert site.ok("halt")["halted"]


@pytest.mark.usefixtures("each_database")
def test_halt_and_pause_work_while_another_writer_holds_the_lock(make_site):
    site = make_site(2, profile=ONE_TRAY + PATIENT).load().serve()
    with site.restarts_held() as restarts:
        rollout_id = site.start(waves=[1, "100%"])
        until(lambda: site.do(lambda: restarts))
        with Database.open(Home(site.path).database_url).write():
            assert "holds all the same" in site.ok("halt", "--reason", "a leak")["warning"]
            assert site("pause", rollout_id).code == 0
            status = site.status(rollout_id)
            assert (status["state"], "a leak" in status["reason"]) == ("paused", True)
    until(lambda: {"halt", "pause"} <= {c["command"] for c in site.ok("log")["commands"]})
    site.ok("halt", "--lift")
    until(lambda: site.status(rollout_id)["pods"]["pod-01"]["state"] == "upgraded")
    assert site.wait(rollout_id).json["pause_cause"] == "operator"
    assert site("resume", rollout_id, "--wait").code == 0
    site.assert_clean()


def test_a_full_disk_is_named_and_a_halt_holds_all_the_same(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], check=False
    ).returncode:
        pytest.skip("a small disk can't be mounted")
    try:
        with Site(disk / "home", 1, profile=ONE_TRAY) as site:
            site.load()
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2**22))
        assert "is full" in rollout(site.path, "doctor").out
        halted = rollout(site.path, "halt")
        assert (halted.code, "is full" in halted.err) == (0, True)
        (disk / "filler").unlink()
        assert "The halt is lifted" in rollout(site.path, "halt", "--lift").out
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_search_attribute_of_the_wrong_type_is_refused(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    address = site.enter_context(Temporal()).address
    site.configure(temporal={"address": address, "namespace": "shared"})

    async def add():
        client = await Client.connect(address)
        kept = Duration(seconds=86400)
        await client.workflow_service.register_namespace(
            RegisterNamespaceRequest(namespace="shared", workflow_execution_retention_period=kept)
        )
        wrong = {"Wave": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD}
        request = AddSearchAttributesRequest(namespace="shared", search_attributes=wrong)
        await client.operator_service.add_search_attributes(request)

    asyncio.run(add())
    until(lambda: "Wave as Keyword, and rollout needs Int" in site("doctor").out)
    assert site("start", site.plan()["id"], "--yes").code == 2


def test_a_probe_outlasts_the_rollouts_continue_as_new(make_site):
    site = make_site(1, profile=ONE_TRAY).load().serve()
    waits = "echo run >> runs; until [ -e go ]; do sleep 0.1; done"
    probe = {"name": "slow", "command": ["sh", "-c", waits], "deadline": "99d"}
    ref = RolloutRef(site.start(canary={"probes": [probe]}), site.files.bundle_name)
    until((site.path / "runs").exists)

    async def wake_until_it_continues(client):
        handle = client.get_workflow_handle(ref.workflow_id)
        first = (await handle.describe()).run_id
        while (await handle.describe()).run_id == first:
            await wake(client, ref)

    with_temporal(site, wake_until_it_continues)
    assert 2000 < histories.largest(Home(site.path)).events < 4000
    assert (site.path / "runs").read_text() == "run\n"
    (site.path / "go").touch()
    assert site.wait(ref.id).code == 0


def test_webhooks_use_the_proxy_and_bmcs_do_not(make_site, monkeypatch):
    site = make_site(1, profile=ONE_TRAY).load()
    heard = listen(site, url=f"http://127.0.0.1:{free_port()}/hook")  # where nothing listens
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", site.listener)
    assert site.serve().roll_out().code == 0
    until(lambda: heard and heard[-1]["event"] == "ended")
