"""There is no Docker engine to test on, so Compose reads the file and plain processes run it."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from clusters import CACHE
from clusters.temporal import Temporal
from rollout.processes import free_port

from forking import forked
from sites import rollout, until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def services():
    program = next((p for p in (CACHE / "compose").rglob("docker-compose") if p.is_file()), None)
    if program is None:
        pytest.skip("it needs docker-compose: run `make clusters`")
    command = [program, "--profile=emulator", "config", "--format=json"]
    settings = os.environ | {"POSTGRES_PASSWORD": "secret"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=settings))["services"]


def test_images_are_pinned_and_ports_are_on_loopback(services):
    pulled = [each["image"] for each in services.values() if "build" not in each]
    assert all(image.partition(":")[2].replace(".", "").isdigit() for image in pulled)
    assert {p["host_ip"] for each in services.values() for p in each.get("ports", ())} == {
        "127.0.0.1"
    }


def test_the_connections_fit_in_postgresqls_limit():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    pools = services["temporal"]["environment"]
    temporal = 4 * (int(pools["SQL_MAX_CONNS"]) + int(pools["SQL_VIS_MAX_CONNS"]))
    six_workers, api, commands, reserved = 6 * 20, 20, 9, 3
    limit = int(services["postgres"]["command"][-1].removeprefix("max_connections="))
    assert temporal + six_workers + api + commands + reserved <= limit


def test_our_services_commands_run_a_rollout(services, postgres, tmp_path, monkeypatch):
    with ExitStack() as stack:
        here = {
            "postgresql://rollout:secret@postgres:5432/rollout": postgres.new_database(),
            "temporal:7233": stack.enter_context(Temporal()).address,
            "--metrics=0.0.0.0:9464": f"--metrics={free_port()}",
            "--port=8400": "--port=0",
            "--host=0.0.0.0": "--host=127.0.0.1",
            "--port=8480": f"--port={(port := free_port())}",
            "http://127.0.0.1:8233": "http://127.0.0.1:8233",
        }
        for name, value in services["worker"]["environment"].items():
            monkeypatch.setenv(name, here[value])
        assert rollout(tmp_path, *services["migrations"]["command"]).code == 0
        for name in ("worker", "api", "emulator"):
            command = [
                "--home",
                str(tmp_path),
                *(here.get(w, w) for w in services[name]["command"]),
            ]
            assert stack.enter_context(forked(command, tmp_path / "log"))[1].startswith(b"ready")

        token = rollout(tmp_path, "token", "create", "ada", "--role=admin").out
        monkeypatch.setenv("ROLLOUT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("ROLLOUT_TOKEN", token)
        files = tmp_path / "emulated"
        rollout(tmp_path, "inventory", "import", files / "inventory.csv")
        rollout(tmp_path, "bundle", "add", files / "emulated-2026.12" / "bundle.yaml")
        until(lambda: rollout(tmp_path, "doctor").code == 0)
        one = ("--select", "pod=pod-01", "--json")
        plan = rollout(tmp_path, "plan", "emulated-2026.12", *one).json
        assert rollout(tmp_path, "start", plan["id"], "--yes", "--wait").code == 0
