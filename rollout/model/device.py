"""A device in its slot, and how to reach it."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from rollout.model.platform import Kind

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    pod: str
    kind: Kind
    bmc: str
    node: str | None = None
    serial: str | None = None
    excluded: str | None = None  # the operator's reason


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def base_url(address: str) -> str:
    """One spelling for a host, `host:port` (both HTTPS) or a URL with an optional path prefix."""
    if "@" in address:
        raise ValueError("the address holds credentials. Name them in site.yaml instead.")
    mend = f"{address!r} is not an address. Write a host, host:port, or an http(s):// URL."
    if _is_ipv6(address):
        address = f"[{address}]"
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        port = url.port
    except ValueError:
        raise ValueError(mend) from None
    host = url.hostname or ""
    well_formed = re.fullmatch(r"[\w.-]+", host, re.ASCII) or _is_ipv6(host)
    # A path without a scheme is nearly always a netmask: 10.0.0.5/24.
    stray = url.query or url.fragment or (url.path and "://" not in address)
    if url.scheme not in _DEFAULT_PORTS or not well_formed or stray or re.search(r"\s", address):
        raise ValueError(mend)
    authority = f"[{host}]" if ":" in host else host
    if port not in (None, _DEFAULT_PORTS[url.scheme]):
        authority += f":{port}"
    return f"{url.scheme}://{authority}{url.path.rstrip('/').removesuffix('/redfish/v1')}"


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
