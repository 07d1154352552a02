"""Sets up and runs the emulated site for `rollout emulate`."""

import shlex
from collections.abc import Iterable
from fnmatch import filter as matching
from pathlib import Path

from rollout.cli import common
from rollout.emulator.bmc import Service
from rollout.emulator.bmcweb import Bmcweb
from rollout.emulator.capture import Capture
from rollout.emulator.faults import Fault, SwitchFault
from rollout.emulator.files import write_files
from rollout.emulator.layout import PodSpec, usual_jobs
from rollout.emulator.replay import Replay
from rollout.emulator.site import EmulatedSite
from rollout.files.captures import read_capture
from rollout.files.home import Home
from rollout.files.jobs import read_jobs
from rollout.model.errors import InputError, suggest
from rollout.model.platform import Kind, Platform
from rollout.model.text import count
from rollout.processes import stop_signal, tune_for_many_devices


def chosen_platforms(home: Home, names: list[str]) -> list[Platform]:
    for name in names:
        if name not in home.platforms:
            raise InputError(
                f"--platform {name}: unknown platform. {suggest(name, home.platforms)}"
            )
    return [home.platforms[name] for name in dict.fromkeys(names)]


def chosen_services(dialect: str, captures: Iterable[str]) -> dict[Kind, Service]:
    services: dict[Kind, Service] = {Kind.COMPUTE: Bmcweb()} if dialect == "bmcweb" else {}
    for written in captures:
        kind, equals, file = written.partition("=")
        if not (equals and file):
            raise InputError(f"--capture {written}: write KIND=FILE, like compute=tray.json.")
        if kind not in (kinds := [each for each in Kind if each is not Kind.ETHERNET]):
            raise InputError(f"--capture {written}: unknown kind. {suggest(kind, kinds)}")
        if Kind(kind) in services:
            raise InputError(
                f"--capture {written}: {kind} devices have a dialect already. Keep one."
            )
        capture = Capture(read_capture(Path(file).expanduser()), file)
        if bool(capture.systems) == (kind == Kind.POWER) or (capture.hmc and kind == Kind.SWITCH):
            raise InputError(f"--capture {written}: that is not a {kind} device. Correct the kind.")
        services[Kind(kind)] = Replay(capture)
    return services


def add_faults(site: EmulatedSite, faults: Iterable[str]) -> None:
    for written in faults:
        glob, equals, name = written.partition("=")
        if not equals:
            raise InputError(
                f"--fault {written}: write DEVICE=FAULT, like pod-03-c07=never_returns."
            )
        trays, switches = matching(site.devices, glob), matching(site.switches, glob)
        known = [*(Fault if trays or not switches else ()), *(SwitchFault if switches else ())]
        if name not in known:
            raise InputError(f"--fault {written}: unknown fault. {suggest(name, known)}")
        if not (trays or switches):
            hint = suggest(glob, [*site.devices, *site.switches])
            raise InputError(f"--fault {written}: no such device. {hint}")
        for tray in trays if name in list(Fault) else ():
            site.devices[tray].add_fault(Fault(name))
        for switch in switches if name in list(SwitchFault) else ():
            site.switches[switch].add_fault(SwitchFault(name))


def add_jobs(site: EmulatedSite, specs: list[PodSpec], file: Path | None) -> None:
    gpus = {name: pod.platform.gpus for name, pod in site.pods.items()}
    for job in read_jobs(file, gpus, site.devices) if file else usual_jobs(specs):
        site.scheduler.submit(job)


async def run_site(site: EmulatedSite, home: Home, port: int, image_bytes: int) -> None:
    stop = stop_signal()
    tune_for_many_devices()
    async with site.serving(port):
        home.create()
        files = write_files(site, home, image_bytes)
        paths = (files.inventory, files.earlier_bundle, files.bundle, files.policy)
        inventory, earlier, bundle, policy = (shlex.quote(str(path)) for path in paths)
        devices = count(len(site.devices) + len(site.switches), "device")
        common.show(
            f"ready: an emulated site of {count(len(site.pods), 'pod')} and "
            f"{devices} at {site.url}, speed {site.speed:g}\n"
            f"Its own record is at {site.url}/record. In another terminal, try:\n"
            f"  export ROLLOUT_HOME={shlex.quote(str(home.path))}\n"
            "  rollout serve &\n"
            f"  rollout inventory import {inventory}\n"
            "  rollout inventory scan\n"
            f"  rollout bundle add {earlier}\n"
            f"  rollout bundle add {bundle}\n"
            f"  rollout plan {files.bundle_name} --policy {policy}"
        )
        await stop.wait()
