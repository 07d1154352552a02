"""Finds the proxy for NetBox or a webhook. BMCs and the scheduler never use one."""

import ipaddress
from contextlib import suppress
from urllib.request import getproxies_environment, proxy_bypass

from yarl import URL

from rollout.model.errors import InputError


def proxy_for(url: URL) -> URL | None:
    """Return the proxy that the environment names for this address, unless NO_PROXY exempts it.

    aiohttp's `trust_env` would also read ~/.netrc, and send a login that nobody meant to.
    """
    proxies = getproxies_environment()
    written = proxies.get(url.scheme, "").strip()
    if not written or _is_exempt(url, proxies.get("no", "")):
        return None
    try:
        proxy = URL(written if "://" in written else f"http://{written}")
    except ValueError:
        proxy = URL()
    if not proxy.host or proxy.scheme not in ("http", "https"):
        raise InputError(
            f"{url.scheme.upper()}_PROXY is not an HTTP proxy. Write it like "
            f"http://proxy.example:3128, or add {url.host} to NO_PROXY."
        )
    return proxy


def _is_exempt(url: URL, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):  # urllib knows names, but not networks such as 10.0.0.0/8
            if ipaddress.ip_address(url.host or "") in ipaddress.ip_network(entry.strip(), False):
                return True
    return bool(proxy_bypass(f"{url.host_subcomponent}:{url.port}"))
