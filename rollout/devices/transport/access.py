"""Connect to a site's devices with the right login, and verify their certificates and host keys."""

import asyncio
import hashlib
import shutil
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import aiohttp

from rollout.devices.errors import DeviceError, LoginError
from rollout.devices.transport.credentials import Keyring, Login
from rollout.devices.transport.http import JsonApi, Trust, answers
from rollout.devices.transport.read_limiter import ReadLimiter
from rollout.devices.transport.refusals import LoginRecord, RefusalStore
from rollout.files.home import Home
from rollout.files.site import ServiceSettings
from rollout.model.device import Device, OsAddress, base_url, is_loopback
from rollout.model.errors import InputError
from rollout.model.ethernet import Switch
from rollout.model.platform import Kind

if TYPE_CHECKING:
    from rollout.devices.transport.ssh import Shell

_COMMANDS_AT_ONCE = 64  # a plane may have thousands of switches, and each run is a process


class Access:
    """This holds what a site's connections share: settings, credentials and an HTTP session."""

    def __init__(
        self, home: Home, http: aiohttp.ClientSession, refusals: RefusalStore | None = None
    ) -> None:
        self.refusals = refusals
        self.home = home
        self.site = home.site
        self.http = http
        self.keyring = Keyring(home)
        self.read_limiter = ReadLimiter()
        self._command_slots = [asyncio.Semaphore(_COMMANDS_AT_ONCE) for _ in range(2)]

    def command_slots(self, only_reads: bool) -> asyncio.Semaphore:
        """Return what limits the runs of `ethernet.command`. A read never waits for a restart."""
        return self._command_slots[only_reads]

    async def answers(self, device: Device) -> bool:
        """Return whether the device's BMC can be reached."""
        return await answers(self.http, base_url(device.bmc))

    def check(self) -> None:
        """Raise InputError for a missing password or a bad CA file, before any device is tried."""
        self.keyring.check()
        _ = self.authorities

    def check_commands(self) -> None:
        """Raise InputError for one of the site's commands that can't be run, before any drain."""
        site = self.site
        commands = {f"hooks.{name}": hook.command for name, hook in site.hooks if hook}
        commands |= {f"health.{name}": each.command for name, each in site.health.items()}
        commands |= {"ethernet.command": site.ethernet.command} if site.ethernet.command else {}
        for place, (program, *_) in commands.items():
            path = str(self.home.path / program) if "/" in program else program
            if "{" not in program and not shutil.which(path):
                raise InputError(
                    f"{self.home.site_file}: {place}: {program} is not a program that this worker "
                    "can run. Name one on PATH, or an executable file relative to the home."
                )

    @cached_property
    def authorities(self) -> dict[str, ssl.SSLContext]:
        """Return a TLS context for each service that has a `ca_file`."""
        contexts = {}
        for name, settings in self.site.services.items():
            if ca := settings.ca_file:
                file = None if str(ca) == "system" else self.home.path / ca
                try:
                    contexts[name] = ssl.create_default_context(cafile=file)
                except OSError as error:
                    place = f"{self.home.site_file}: {name}.ca_file"
                    raise InputError(f"{place}: {error.strerror}. Name a PEM file.") from None
        return contexts


class Connections:
    """This connects to the APIs of a tray or an Ethernet switch.

    Each certificate or host key that is seen for the first time is added to `pins`.
    """

    def __init__(
        self, access: Access, device: Device | Switch, platform: str, pins: dict[str, str]
    ) -> None:
        self._access = access
        self._device = device
        self._platform = platform
        self.pins = pins
        self._first_uses: dict[str, _TrustOnFirstUse] = {}

    async def _login(self, service: str, record: LoginRecord) -> Login:
        return await record.check(
            await self._access.keyring.login(service, self._device, self._platform)
        )

    def api(self, service: str, url: str, root: str) -> JsonApi:
        access = self._access
        record = LoginRecord(access.refusals, f"{self._device.name} {url}{root}")
        return JsonApi(
            access.http,
            url,
            root,
            login=lambda: self._login(service, record),
            trust=lambda: self._trust(service, url),
            await_turn=access.read_limiter.acquire,
            record_login=record.record,
        )

    async def _trust(self, service: str, url: str) -> Trust:
        """Choose how to verify the device: by a CA, by its pinned certificate, or not at all."""
        settings: ServiceSettings = getattr(self._access.site, service)
        if url.startswith("http://"):
            if not (settings.allow_plain_http or is_loopback(url)):
                raise DeviceError(
                    "plain HTTP would expose the password. "
                    f"Use https, or set {service}.allow_plain_http."
                )
            return True
        if not settings.verify_identity:
            return False
        if authority := self._access.authorities.get(service):
            return authority
        if service not in self.pins:
            self._first_uses.setdefault(service, _TrustOnFirstUse(self.pins, service))
        return self._first_uses.get(service) or _pinned(self.pins[service])


class DeviceConnections(Connections):
    """This holds the Redfish, NVOS and SSH connections to one device."""

    _device: Device

    def __init__(self, access: Access, device: Device, platform: str) -> None:
        super().__init__(access, device, platform, dict(device.pins))
        self._os_service = "nvos" if device.kind is Kind.SWITCH else "ssh"
        self.redfish = self.api("bmc", base_url(device.bmc), "/redfish/")

    @property
    def has_os(self) -> bool:
        known = self._device.os is not None and self._device.kind is not Kind.POWER
        return known and self._os_service in self._access.site.services

    @property
    def verifies_os(self) -> bool:
        return not self.has_os or self._access.site.services[self._os_service].verify_identity

    @cached_property
    def nvos(self) -> JsonApi:
        return self.api("nvos", self._os().web, "/nvue_v1/")

    @asynccontextmanager
    async def shell(self) -> AsyncIterator["Shell"]:
        address, access = self._os(), self._access
        try:
            from rollout.devices.transport.ssh import connect
        except ImportError:
            raise DeviceError("SSH needs the `ssh` extra: pip install '.[ssh]'") from None
        settings = access.site.services[self._os_service]
        record = LoginRecord(access.refusals, f"{self._device.name} ssh {address.ssh_host}")
        login = await self._login(self._os_service, record)
        known_hosts = settings.known_hosts and access.home.resolve(settings.known_hosts)
        sudo = bool(access.site.ssh and access.site.ssh.sudo)
        try:
            async with connect(
                address, login, self.pins, known_hosts, settings.verify_identity, sudo
            ) as shell:
                await record.record(login, was_accepted=True)
                yield shell
        except LoginError:
            await record.record(login, was_accepted=False)
            raise

    def _os(self) -> OsAddress:
        if self._device.os is None or not self.has_os:
            raise DeviceError(
                f"it needs an `os` address in the inventory, and `{self._os_service}` in site.yaml"
            )
        return OsAddress.parse(self._device.os)


# There is room for the certificates of a very large fleet, and memory stays bounded.
@lru_cache(maxsize=100_000)
def _pinned(fingerprint: str) -> aiohttp.Fingerprint:
    """Return one object per fingerprint, since aiohttp pools connections by that object."""
    return aiohttp.Fingerprint(bytes.fromhex(fingerprint))


class _TrustOnFirstUse(aiohttp.Fingerprint):
    """This pins the first certificate that it sees, and checks later ones against it.

    Fetching the certificate over a separate connection would double the time of a scan.
    """

    def __init__(self, pins: dict[str, str], service: str) -> None:
        super().__init__(bytes(32))
        self._pins, self._service = pins, service

    def check(self, transport: asyncio.Transport) -> None:
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        seen = hashlib.sha256(certificate).hexdigest()
        _pinned(self._pins.setdefault(self._service, seen)).check(transport)
