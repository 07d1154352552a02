"""CPU for a tray's flash, activation and verification: ours against a playbook of Ansible's.

Both work over TLS on one emulated site, in turn. Needs `pip install ansible`, on PATH.
"""

import csv
import json
import math
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness import Bench, Targets, children, cpu_seconds, peak_mb
from rollout.emulator.resources import AUX_RESET, ROOT
from rollout.emulator.sessions import USERNAME
from rollout.files.home import Home
from rollout.model.platform import Platform

_SPEED, _OUR_PODS, _THEIR_POD = 60, 8, "pod-09"
# The emulator's times vary, and this is past nearly all of them, so Ansible rarely polls twice.
_SLACK = 1.3
_POLICY = {
    "waves": ["100%"],
    "limits": {"pods_out": "100%"},
    "training": {"spare_reserve": 0},
    "canary": {"soak": "0s"},
}
# As the playbook does.
_OVERLAPPING = "extends: gb300-nvl72\ngpus_needed: 64\ncompute: {overlap_writes: true}"


@dataclass(frozen=True)
class Spent:
    trays: list[str]
    cpu_seconds: float
    wall_seconds: float
    peak_mb: float

    @property
    def ms_a_tray(self) -> float:
        return self.cpu_seconds / len(self.trays) * 1000

    def __str__(self) -> str:
        return (
            f"{len(self.trays)} trays, {self.ms_a_tray:,.1f} ms of CPU each, "
            f"{self.wall_seconds:.0f} s in all, {self.peak_mb:,.0f} MB"
        )


def ours(bench: Bench, devices: list[dict[str, str]]) -> Spent:
    """Switch trays count too, though they take one image where a compute tray takes two."""
    worker = bench.serve("serve", "--port=0", "--ui-port=0")
    bench.files.policy.write_text(yaml.safe_dump(_POLICY))
    bench.run("inventory", "import", bench.files.inventory)
    bench.run("bundle", "add", bench.files.bundle)
    chosen = ("--policy", bench.files.policy, "--select", f"pod=pod-0[1-{_OUR_PODS}]")
    plan = bench.run("plan", bench.files.bundle_name, *chosen).result
    processes = (worker, *children(worker))
    before = sum(map(cpu_seconds, processes))
    run = bench.run("start", plan["id"], "--yes", "--wait")
    return Spent(
        [d["name"] for d in devices if d["pod"] != _THEIR_POD],
        sum(map(cpu_seconds, processes)) - before,
        run.seconds,
        sum(map(peak_mb, processes)),
    )


def theirs(bench: Bench, devices: list[dict[str, str]], program: str) -> Spent:
    hosts = {
        d["name"]: {"bmc": d["bmc"].removeprefix("https://")}
        for d in devices
        if d["pod"] == _THEIR_POD and d["kind"] == "compute"
    }
    values = _variables(bench, Home(bench.path).platforms["clemente"])
    inventory, log = bench.path / "hosts.json", bench.path / "ansible.log"
    inventory.write_text(json.dumps({"all": {"hosts": hosts, "vars": values}}))
    password = bench.files.inventory.with_name("bmc-password").read_text()
    settings = {
        "BMC_PASSWORD": password,
        "ANSIBLE_PIPELINING": "1",
        "ANSIBLE_HOME": str(bench.path / "ansible"),
    }
    playbook = Path(__file__).with_name("playbook.yml")
    began, most_mb = time.monotonic(), 0.0
    with log.open("wb") as out:
        child = subprocess.Popen(
            [program, "--inventory", inventory, "--forks", str(len(hosts)), playbook],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
            env=os.environ | settings,
        )
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            most_mb = max(most_mb, _shared_mb(child.pid))
            time.sleep(0.5)
    child.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
    if child.returncode:
        sys.exit(f"The playbook failed: {log.read_text()[-3000:]}")
    return Spent(list(hosts), usage.ru_utime + usage.ru_stime, time.monotonic() - began, most_mb)


def _variables(bench: Bench, platform: Platform) -> dict[str, Any]:
    manifest, times = yaml.safe_load(bench.files.bundle.read_text()), platform.times
    images = [image for image in manifest["images"] if image["kind"] == "compute"]
    waits = {"write": times.tray_write, "cycle": times.aux_cycle}
    waits["boot"] = times.host_boot + times.verify
    return {
        "ansible_python_interpreter": "{{ ansible_playbook_python }}",
        "username": USERNAME,
        "images": [
            {
                "file": str(bench.files.bundle.with_name(image["file"])),
                "targets": [f"{ROOT}/Chassis/HGX_Chassis_0"] * (image["target"] == "hgx"),
            }
            for image in images
        ],
        "versions": [version for image in images for version in image["expect"].values()],
        "cycle": {"uri": ROOT + AUX_RESET, "reset_type": "AuxPowerCycle"},
        "waits": {step: math.ceil(usual * _SLACK / _SPEED) for step, usual in waits.items()},
    }


def _shared_mb(pid: int) -> float:
    """Of a process and all below it, counting once each page that forks share."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        own = sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6
        return own + sum(map(_shared_mb, children(pid)))
    except OSError:  # it has just ended
        return 0.0


def main() -> None:
    program = shutil.which("ansible-playbook") or sys.exit("Run `pip install ansible` first.")
    with Bench() as bench:
        site = ("--pods", _OUR_PODS + 1, "--platform", "clemente", "--speed", _SPEED, "--tls")
        (bench.path / "platforms").mkdir()
        (bench.path / "platforms" / "clemente.yaml").write_text(_OVERLAPPING)
        (jobs := bench.path / "jobs.yaml").write_text("jobs: []")
        bench.serve("emulate", *site, "--jobs", jobs, "--no-random-faults")
        with bench.files.inventory.open() as file:
            trays = list(csv.DictReader(file))
        ansible, rollout = theirs(bench, trays, program), ours(bench, trays)
        off_target = set(bench.record()["off_target"])
    print(f"Ansible: {ansible}\nrollout: {rollout}")
    targets = Targets()
    targets.holds("every tray is on target", off_target.isdisjoint(ansible.trays + rollout.trays))
    targets.at_least("times less CPU a tray", round(ansible.ms_a_tray / rollout.ms_a_tray), 100)
    targets.exit()


if __name__ == "__main__":
    main()
