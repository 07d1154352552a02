"""PostgreSQL, a Temporal of its own behind mutual TLS, and a worker for each fabric."""

import asyncio
import ssl
from contextlib import suppress
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from clusters.temporal import Temporal
from rollout.emulator.certificates import Authority
from rollout.processes import free_port

from fleets import job
from sites import background_loop, until

pytestmark = pytest.mark.slow


def behind_mutual_tls(site, port):
    """Returns the settings that reach it."""
    authority = Authority(site.path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=authority.pem.decode())
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    authority.issue("either", context)
    (site.path / "ca.pem").write_bytes(authority.pem)

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, inner_writer), pipe(inner_reader, writer))

    run = site.enter_context(background_loop())
    proxy = run(asyncio.start_server(forward, "127.0.0.1", 0, ssl=context))
    address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    return {
        "address": address,
        "ca_file": "ca.pem",
        "cert_file": "chain.pem",
        "key_file": "chain.pem",
    }


def failed(site):
    return {c["check"]: c["detail"] for c in site("doctor", "--json").json["checks"] if not c["ok"]}


@pytest.mark.usefixtures("on_postgres")
def test_a_whole_rollout_with_a_worker_for_each_fabric(make_site):
    site = make_site(4, [job("j", "pod-02")], fabrics=2)
    temporal = behind_mutual_tls(site, site.enter_context(Temporal()).port)
    site.configure(temporal={key: temporal[key] for key in ("address", "ca_file")})
    assert list(failed(site)) == ["database", "temporal"]
    site.configure(temporal=temporal, image_store="shared")
    site.load_both()
    port = free_port()
    first = site.spawn("worker", "--fabric=hall-1", f"--metrics={port}")
    until(lambda: failed(site) == {"workers": "None serves fabric hall-2. Run `rollout worker`."})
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
    assert samples["rollout_lost_gpu_hours", None] == result.json["lost_gpu_hours"] > 0
    assert len(site.ok("reliability")["rollouts"]) == 1

    first.terminate()
    first.join(30)
    assert first.exitcode == 0
