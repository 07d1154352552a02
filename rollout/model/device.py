"""Defines a device in its slot, and the addresses that reach it."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import urlsplit

from rollout.model.discovery import Discovery
from rollout.model.platform import Kind

_PLAIN_HOST = re.compile(r"[a-z0-9.-]+")
_HOST_NAME = re.compile(r"(?:(?!-)[\w-]{1,63}(?<!-)(?:\.|$))+")
_LONGEST_HOST_NAME = 253
# No host name ends in a number or begins with three, so such a host was meant as an IPv4 address.
_MEANT_AS_IPV4 = re.compile(
    r"(?:.*\.)?(?:[0-9]+|0x[0-9a-f]*)\.?|(?:[0-9]+\.){3}[^.]*|(?:[0-9]+\.)+[0-9][^.]*"
)
_PLACEHOLDERS = frozenset({"na", "none", "null", "nan", "unknown", "tbd", "tba", "todo"})
_DEFAULT_PORTS = {"http": 80, "https": 443}

EMPTY_SLOT = "its hardware was retired"  # as a reason for an exclusion


class Source(StrEnum):
    """Says where a component's version is read. Ids other than Redfish's have it as a prefix."""

    REDFISH = "redfish"
    NVOS = "nvos"
    NIC = "nic"


_PREFIXES = {"nvos": Source.NVOS, "nic": Source.NIC}
# Names for a Redfish component that outlast a change of its id.
_STABLE_NAMES = ("manager", "bios", "name")


def prefix_of(component: str) -> str:
    """Return a component id's prefix, such as `nvos` in `nvos:image`, or an empty string."""
    prefix, colon, _ = component.partition(":")
    return prefix if colon and (prefix in _PREFIXES or prefix in _STABLE_NAMES) else ""


def source_of(component: str) -> Source:
    return _PREFIXES.get(component.partition(":")[0], Source.REDFISH)


@dataclass(frozen=True, slots=True)
class Hardware:
    """Identifies the physical unit that is in a slot."""

    serial: str
    manufacturer: str | None = None
    part_number: str | None = None


@dataclass(frozen=True, slots=True)
class Device:
    """Describes a compute tray, switch tray or power shelf, as the inventory knows it."""

    name: str
    pod: str
    kind: Kind
    bmc: str
    rack: str = ""
    os: str | None = None
    node: str | None = None
    serial: str | None = None
    manufacturer: str | None = None
    part_number: str | None = None
    excluded: str | None = None  # the operator's reason
    pins: Mapping[str, str] = field(default_factory=dict)  # fingerprints, by service
    discovery: Discovery | None = None  # None until its controller has been read

    @property
    def hardware(self) -> Hardware | None:
        """Return the hardware in this slot, or None until it has been read."""
        known = self.serial and (self.manufacturer or self.part_number)
        return Hardware(self.serial or "", self.manufacturer, self.part_number) if known else None

    def with_aliases(self, versions: Mapping[str, str | None]) -> dict[str, str | None]:
        """Return these versions, adding an entry for each of the device's stable names."""
        aliases = self.discovery.aliases if self.discovery else {}
        return {name: versions[of] for name, of in aliases.items() if of in versions} | {**versions}


@dataclass(frozen=True)
class OsAddress:
    ssh_host: str
    ssh_port: int
    web: str  # NVOS's REST API

    @classmethod
    def parse(cls, address: str) -> "OsAddress":
        """Parse a host or `host:port` for SSH, optionally followed by a web URL.

        The web URL defaults to `https://host`.
        """
        first, *more = address.split()
        ssh = urlsplit(base_url(first.removeprefix("ssh://")))
        if ("://" in first and not first.startswith("ssh://")) or len(more) > 1:
            raise ValueError(
                f"{address!r} is not an OS address. Write a host, or host:port for SSH."
            )
        host = ssh.hostname or ""
        return cls(host, ssh.port or 22, base_url(more[0] if more else host))

    @classmethod
    def check(cls, address: str) -> None:
        """Raise ValueError if a new OS address is malformed, or no device can have it."""
        cls.parse(address)
        for part in address.removeprefix("ssh://").split():
            check_address(part)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def base_url(address: str) -> str:
    """Normalize an address to a base URL, or raise ValueError.

    The address may be a host or `host:port`, which both mean HTTPS, or a URL with an optional path
    prefix.
    """
    if _PLAIN_HOST.fullmatch(address):  # as nearly all are, in an inventory of 400,000
        return f"https://{address}"
    if "@" in address:
        raise ValueError("the address holds credentials. Name them in site.yaml instead.")
    fix = f"{address!r} is not an address. Write a host, host:port, or an http(s):// URL."
    if _is_ipv6(address):
        address = f"[{address}]"
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        port = url.port
    except ValueError:
        raise ValueError(fix) from None
    host = url.hostname or ""
    well_formed = re.fullmatch(r"[\w.-]+", host, re.ASCII) or _is_ipv6(host)
    # A path without a scheme is nearly always a netmask: 10.0.0.5/24.
    stray = url.query or url.fragment or (url.path and "://" not in address)
    if url.scheme not in _DEFAULT_PORTS or not well_formed or stray or re.search(r"\s", address):
        raise ValueError(fix)
    authority = f"[{host}]" if ":" in host else host
    if port not in (None, _DEFAULT_PORTS[url.scheme]):
        authority += f":{port}"
    return f"{url.scheme}://{authority}{url.path.rstrip('/').removesuffix('/redfish/v1')}"


def check_address(address: str) -> str:
    """Return an address's base URL, or raise ValueError if no device can have that address.

    This is for new input. `base_url` accepts more, so that addresses stored earlier still load.
    """
    url = base_url(address)
    host, port = address, None
    if not _PLAIN_HOST.fullmatch(address):
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    if port == 0:
        raise ValueError(f"{address!r} has the port 0. Use a port from 1 to 65535.")
    if len(host) > _LONGEST_HOST_NAME:
        raise ValueError(f"{address[:40]!r}... is too long for a host name. Correct it.")
    if ":" in host or _MEANT_AS_IPV4.fullmatch(host):
        try:
            ip = ipaddress.ip_address(host)
        except ValueError:
            raise ValueError(
                f"{address!r} is not an IP address. Write four numbers from 0 to 255, like "
                "10.0.0.5. If a spreadsheet changed it, format the column as text."
            ) from None
        if ip.is_unspecified or ip.is_multicast or host.startswith("255."):
            raise ValueError(f"{address!r} is not the address of one device. Give its own.")
    elif host in _PLACEHOLDERS or not _HOST_NAME.fullmatch(host):
        raise ValueError(f"{address!r} is not a host name. Write it like bmc-01.example.")
    return url


def is_secure(url: str) -> bool:
    """Return whether a URL is HTTPS, or is plain HTTP that never leaves this machine."""
    return url.startswith("https://") or (url.startswith("http://") and is_loopback(url))


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
