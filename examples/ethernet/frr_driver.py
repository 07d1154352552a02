#!/usr/bin/env python3
"""Drive a Linux switch that routes with FRR. This is an example for `ethernet.command`.

rollout runs it as `frr_driver.py VERB NAME [IMAGE]`, and may repeat any verb. It logs in to the
switch's `os` address as root. An image is a program that installs itself, as an ONIE installer
is, and that writes its version to RELEASE. For another system, change the commands.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

FOLDER = "/var/lib/switch"
RELEASE, IMAGE = f"{FOLDER}/release", f"{FOLDER}/image"
PORTS = "swp"  # how the names of the front-panel ports begin
MEASURE_FOR = 0.3  # seconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ssh", default="ssh -o BatchMode=yes -l root --", help="how to log in")
parser.add_argument("verb", choices=("read", "stage", "drain", "activate", "undrain"))
parser.add_argument("name")
parser.add_argument("image", nargs="?", type=Path)
arguments = parser.parse_args()


def run(script: str, send: Path | None = None) -> str:
    """Run a shell script on the switch and return its output, or exit if it fails."""
    address = os.environ.get("ROLLOUT_OS_ADDRESS") or arguments.name
    with open(send or os.devnull, "rb") as file:
        login = [*shlex.split(arguments.ssh), address]
        done = subprocess.run([*login, f"set -e; {script}"], stdin=file, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"{arguments.name}: `{script}` exited with {done.returncode}")
    return done.stdout.decode()


def read() -> None:
    # Anything that shows the new version must come from after the restart, hence the lock.
    ports = "ip -json -stats link"
    steps = [f"flock -ns {FOLDER} cat {RELEASE}", ports, f"sleep {MEASURE_FOR}", ports]
    steps += ["vtysh -c 'show bgp summary json'", "vtysh -c 'show running-config bgpd'"]
    version, first, _, second, bgp, settings = run("; printf '\\0'; ".join(steps)).split("\0")
    before, now = (
        [port for port in json.loads(each) if port["ifname"].startswith(PORTS)]
        for each in (first, second)
    )
    received = [sum(port["stats64"]["rx"]["bytes"] for port in each) for each in (before, now)]
    peers = {
        name: peer for family in json.loads(bgp).values() for name, peer in family["peers"].items()
    }
    state = {
        "version": version.strip(),
        "drained": "bgp graceful-shutdown" in map(str.strip, settings.splitlines()),
        "gbps": abs(received[1] - received[0]) * 8 / MEASURE_FOR / 1e9,
        "links_up": sum(port["operstate"] == "UP" for port in now),
        "sessions_up": sum(peer["state"] == "Established" for peer in peers.values()),
    }
    print(json.dumps(state))


def stage() -> None:
    run(f"cat > {IMAGE}.part; chmod +x {IMAGE}.part; mv {IMAGE}.part {IMAGE}", arguments.image)


def configure(line: str) -> None:
    # It is saved, or the switch would come back from its restart attracting traffic.
    run(f"vtysh -c configure -c 'router bgp' -c '{line}' -c end -c 'write memory'")


def activate() -> None:
    # The image is removed last, so a repeat finishes what was cut short, or else does nothing.
    # `setsid` lets the restart go on if the connection is lost.
    restart = f"[ ! -e {IMAGE} ] || ({IMAGE} && /usr/lib/frr/frrinit.sh restart && rm {IMAGE})"
    run(f"setsid -w flock -o {FOLDER} sh -c '{restart}' > {FOLDER}/log 2>&1")


{
    "read": read,
    "stage": stage,
    "drain": lambda: configure("bgp graceful-shutdown"),
    "activate": activate,
    "undrain": lambda: configure("no bgp graceful-shutdown"),
}[arguments.verb]()
