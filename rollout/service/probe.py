"""Probes one controller, by its name or its address. It needs no Temporal."""

from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from sqlalchemy import select

from rollout.db.database import Database
from rollout.db.tables import IN_USE, DeviceRow, PodRow
from rollout.devices.drivers import probe
from rollout.devices.drivers.anonymise import anonymise
from rollout.devices.errors import DeviceError
from rollout.devices.transport.access import Access
from rollout.files.home import Home
from rollout.inventory.devices import devices_of
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.switches import find_switch
from rollout.model.device import Device, base_url, check_address
from rollout.model.dialect import choose
from rollout.model.discovery import Discovery
from rollout.model.errors import FailedError, InputError, NotFound, suggest
from rollout.model.platform import Kind, Platform
from rollout.model.probe_report import ProbeReport
from rollout.runtime.refused_logins import StoredRefusals
from rollout.service.context import Context

# The platforms to guess when none is given: one for an NVLink rack, one for a standalone server.
_RACK, _SERVER = "gb200-nvl72", "hgx-h100"
_NOT_FOR_SWITCHES = "an Ethernet switch has no controller. Run `rollout inventory scan` instead."


async def probe_device(
    context: Context,
    what: str,
    platform_name: str | None,
    kind: Kind | None,
    on_capture: Callable[[dict[str, Any]], None] | None,
) -> ProbeReport:
    """Probe a device. For an address that is not in the inventory, guess the platform and kind."""
    home = context.home
    if platform_name and platform_name not in home.platforms:
        hint = suggest(platform_name, home.platforms)
        raise InputError(f"--platform {platform_name}: unknown platform. {hint}")
    if kind is Kind.ETHERNET:
        raise InputError(f"--kind ethernet: {_NOT_FOR_SWITCHES}")
    listed, its_platform = _in_inventory(home, what)
    if listed is None or listed.name != what:
        context.principal.authorize("inventory.probe(address)")
    device = listed or Device(what, "", Kind.COMPUTE, _address(what))
    device = replace(device, kind=kind or device.kind, discovery=None)
    platform = home.platforms[platform_name] if platform_name else its_platform
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as http:
        access = Access(home, http, StoredRefusals(context.database) if home.has_database else None)
        access.check()
        try:
            link, components = await probe.connect(
                access, device, platform or home.platforms[_RACK]
            )
            if listed is None and not (kind and platform):
                found = link.controller.found
                device = replace(
                    device, kind=kind or probe.guess_kind(found), pins=link.connections.pins
                )
                platform = platform or _likely_platform(home, found, device.kind)
                link, components = await probe.connect(access, device, platform)
            if link.controller.platform.profile_of(device.kind) is None:
                raise InputError(
                    f"It is a {device.kind} device, and {link.controller.platform.name} has none. "
                    "Give another --platform or --kind."
                )
            report = await probe.probe(link, device, components, bool(home.site.image_url))
            bodies = await probe.capture(link) if on_capture else {}
        except DeviceError as error:
            raise FailedError(f"{what} can't be read: {error}") from None
    if on_capture:
        host = urlsplit(base_url(device.bmc)).hostname
        own = filter(None, (host, device.name, device.node, device.serial))
        on_capture(anonymise(bodies, [*own, *access.keyring.secrets]))
    return report


def _address(text: str) -> str:
    try:
        return check_address(text)
    except ValueError as error:
        raise InputError(f"No device has that name, and {error}") from None


def _in_inventory(home: Home, what: str) -> tuple[Device | None, Platform | None]:
    """Return the device with this name or address, and its platform. Never create a database."""
    if not home.has_database:
        return None, None
    database = Database.open(home.database_url)
    try:
        with database.read() as session:
            if find_switch(session, what):
                raise InputError(f"{what}: {_NOT_FOR_SWITCHES}")
            rows = session.execute(
                select(DeviceRow.name, DeviceRow.bmc, DeviceRow.pod).where(IN_USE)
            )
            places = {name: (bmc, pod) for name, bmc, pod in rows}
            name = what if what in places else _with_address(what, places)
            if name is None:
                return None, None
            pod = session.get_one(PodRow, places[name][1])
            device = next(each for each in devices_of(session, [pod.name]) if each.name == name)
            return device, (stored_platforms(session) | home.platforms)[pod.platform]
    finally:
        database.engine.dispose()


def _with_address(what: str, places: dict[str, tuple[str, str]]) -> str | None:
    url = _address(what)
    name = next((name for name, (bmc, _) in places.items() if base_url(bmc) == url), None)
    # A mistyped name must not be taken for a host, and sent the password.
    if name is None and places and not set(what) & set(".:"):
        near = "".join(f" Did you mean {each!r}?" for each in get_close_matches(what, places, 1))
        raise NotFound(f"No device is named {what!r}.{near} For a host, write {url}.")
    return name


def _likely_platform(home: Home, found: Discovery, kind: Kind) -> Platform:
    named = choose(home.platforms[_RACK].dialects, found.said).probe_as
    in_a_rack = kind is not Kind.COMPUTE or bool(found.leaks.detectors)
    return home.platforms.get(named or "") or home.platforms[_RACK if in_a_rack else _SERVER]
