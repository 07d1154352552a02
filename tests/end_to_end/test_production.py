"""PostgreSQL, a Temporal of its own behind mutual TLS, and a worker for each fabric."""

import asyncio
import os
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import urlopen

import hpack
import pytest
from hyperframe.frame import Frame, HeadersFrame
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import histories
from clusters.temporal import Temporal
from rollout.db.database import Database
from rollout.emulator.certificates import Authority
from rollout.files.home import Home
from rollout.processes import free_port

from fleets import job
from sites import ONE_TRAY, background_loop, until

pytestmark = pytest.mark.slow


def behind_tls(site, port, api_key=None):
    """It asks for the API key, or else for a certificate. Returns the settings that reach it."""
    authority = Authority(site.path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=authority.pem.decode())
    context.verify_mode = ssl.CERT_NONE if api_key else ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    authority.issue("either", context)
    (site.path / "ca.pem").write_bytes(authority.pem)

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def pipe_while_keyed(reader, writer):
        decoder = hpack.Decoder()
        with suppress(OSError, asyncio.IncompleteReadError):
            writer.write(await reader.readexactly(24))  # HTTP/2's preface
            while True:
                frame, length = Frame.parse_frame_header(head := await reader.readexactly(9))
                body = await reader.readexactly(length)
                if isinstance(frame, HeadersFrame):
                    frame.parse_body(memoryview(body))
                    if ("authorization", f"Bearer {api_key}") not in decoder.decode(frame.data):
                        break
                writer.write(head + body)
        writer.close()

    async def forward(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        inward = pipe_while_keyed if api_key else pipe
        await asyncio.gather(inward(reader, inner_writer), pipe(inner_reader, writer))

    run = site.enter_context(background_loop())
    proxy = run(asyncio.start_server(forward, "127.0.0.1", 0, ssl=context))
    settings = {"address": f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}", "ca_file": "ca.pem"}
    if api_key:
        return settings | {"api_key_file": "key"}
    return settings | {"cert_file": "chain.pem", "key_file": "chain.pem"}


def failed(site):
    return {c["check"]: c["detail"] for c in site("doctor", "--json").json["checks"] if not c["ok"]}


@pytest.mark.usefixtures("on_postgres")
def test_a_whole_rollout_with_a_worker_for_each_fabric(make_site):
    site = make_site(4, [job("j", "pod-02")], fabrics=2)
    temporal = behind_tls(site, site.enter_context(Temporal()).port)
    site.configure(temporal={key: temporal[key] for key in ("address", "ca_file")})
    assert list(failed(site)) == ["database", "temporal"]
    site.configure(temporal=temporal, image_store="shared")
    site.load_both()
    port = free_port()
    first = site.spawn("worker", "--fabric=hall-1", f"--metrics={port}")
    until(
        lambda: failed(site) == {"workers": "No worker serves fabric hall-2. Run `rollout worker`."}
    )
    site.spawn("worker", "--fabric=hall-2")
    until(lambda: site("doctor").code == 0)

    result = site.roll_out(waves=[1, "100%"])
    assert result.code == 0
    site.assert_clean()
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = {
        (s.name, s.labels.get("state") or s.labels.get("phase")): s.value
        for family in families
        for s in family.samples
    }
    assert (
        samples["rollout_pods", "upgraded"] == samples["rollout_phase_seconds_count", "flash"] == 4
    )
    assert samples["rollout_lock_wait_seconds_count", None] > 0
    assert ("rollout_decision_seconds_count", None) in samples
    assert samples["rollout_lost_gpu_hours", None] == result.json["lost_gpu_hours"] > 0
    assert len(site.ok("reliability")["rollouts"]) == 1

    first.terminate()
    first.join(30)
    assert first.exitcode == 0


def test_every_call_to_temporal_carries_the_api_key(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    site.configure(temporal=behind_tls(site, site.enter_context(Temporal()).port, "s3cret"))
    (site.path / "key").write_text("wrong-key\n")
    refused = site("start", site.plan()["id"], "--yes")
    assert refused.code == 2
    assert "can't be used" in refused.err
    assert "wrong-key" not in refused.err
    (site.path / "key").write_text("s3cret\n")
    site.spawn("worker")
    assert site.roll_out().code == 0
    site.assert_clean()


@pytest.mark.timeout(480)
def test_histories_and_payloads_stay_small_with_many_pods_at_once(make_site):
    site = make_site(150, profile=ONE_TRAY, speed=100).load().serve()
    assert site.roll_out().code == 0
    largest = histories.largest(Home(site.path))
    assert largest.events < 4000
    # A hundred pods are launched at a time, and all 150 would take 20,000 bytes.
    assert 1000 < largest.payload_bytes < 16_000


@pytest.mark.usefixtures("on_postgres")
def test_a_worker_starts_although_the_last_one_froze_part_way_through_a_write(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    frozen = Database.open(os.environ["ROLLOUT_DATABASE"])
    is_frozen, may_wake = threading.Event(), threading.Event()

    def batch(session):
        driver = session.connection().connection.driver_connection
        with driver.pipeline():  # which PostgreSQL's own timeout doesn't cover
            driver.execute("SELECT 1").fetchone()
            is_frozen.set()
            may_wake.wait()

    with ThreadPoolExecutor() as pool:
        late = pool.submit(asyncio.run, frozen.run_write(batch))
        try:
            assert is_frozen.wait(30)
            site.serve()
        finally:
            may_wake.set()
        assert late.exception()
    frozen.engine.dispose()
