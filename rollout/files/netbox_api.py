"""Fetches NetBox's devices from its REST API, page by page."""

import asyncio
import json
import os
import ssl
import sys
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
from pydantic import TypeAdapter
from yarl import URL

from rollout.files.limits import LARGEST_PAGE, MOST_ROWS
from rollout.files.listing import Listing
from rollout.files.netbox import HEADINGS, NetBoxMapping, Several, translate
from rollout.files.problems import Problems
from rollout.files.proxies import proxy_for
from rollout.files.table import column_name
from rollout.files.text import Lines, read_bytes
from rollout.model.device import is_loopback
from rollout.model.errors import InputError, suggest

_DEVICES = "/api/dcim/devices/"
_ASKED_FOR = {"limit": "1000", "exclude": "config_context"}
# For each page. A busy NetBox gets minutes to answer, but a wrong address fails quickly.
_TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=10)
_NAMED_BY = ("name", "model", "address", "value", "display")
_REPEATING = ("site", "rack", "role", "role_slug", "device_type", "status")
_CHANGED = "its devices changed while they were being read. Run the import again."

Fields = dict[str, str]
_FETCHED_LINE = TypeAdapter(tuple[int, Fields, list[str]])  # with the fields that are lists


def fetch(address: str, mapping: NetBoxMapping, folder: Path, needs_pods: bool) -> Listing:
    """Fetch the devices at `address`: NetBox's base URL, or its device list with a filter."""
    server, devices = asyncio.run(_devices(address, mapping, folder, needs_pods))
    return _listing(server, devices, mapping, needs_pods)


async def fetch_to_send(
    address: str, mapping: NetBoxMapping, folder: Path, needs_pods: bool
) -> tuple[str, bytes]:
    """Fetch the devices as `fetch` does. Return NetBox's address, and a file for `read_fetched`."""
    server, devices = await _devices(address, mapping, folder, needs_pods)
    lines = (
        json.dumps([number, fields, [k for k, text in fields.items() if isinstance(text, Several)]])
        for number, fields in devices.items()
    )
    return server, "\n".join(lines).encode()


def read_fetched(path: Path, server: str, mapping: NetBoxMapping, needs_pods: bool) -> Listing:
    """Read what `fetch_to_send` made. So NetBox's token never reaches the HTTP API's server."""
    devices, wanted = {}, mapping.fields(needs_pods)
    for line in Lines(path, read_bytes(path)):
        try:
            number, fields, lists = _FETCHED_LINE.validate_json(line)
        except ValueError:
            raise InputError(f"{path}: it is not what `rollout inventory import` sends.") from None
        fields |= {name: Several(fields[name]) for name in lists if name in fields}
        devices[number] = _wanted_of(server, fields, wanted)
    return _listing(server, devices, mapping, needs_pods)


async def _devices(
    address: str, mapping: NetBoxMapping, folder: Path, needs_pods: bool
) -> tuple[str, dict[int, Fields]]:
    url = _first_page(address, mapping)
    trust, proxy = _trust(mapping, folder), _proxy(url, mapping)
    devices = await _pages(url, _login(mapping), trust, proxy, mapping.fields(needs_pods))
    return str(url.with_query(None)), devices


def _listing(
    server: str, devices: dict[int, Fields], mapping: NetBoxMapping, needs_pods: bool
) -> Listing:
    problems = Problems(server, lambda number: f"{server}{number}/")
    # Each device is let go once it is translated, so that the fleet is not in memory twice.
    rows = ((number, devices.pop(number)) for number in list(devices))
    return translate(rows, mapping, problems, needs_pods)


def _first_page(address: str, mapping: NetBoxMapping) -> URL:
    try:
        url = URL(address)
    except ValueError:
        url = URL()
    if not url.host or url.user or url.password:
        raise InputError("Write NetBox's address like https://netbox.example, with no login in it.")
    if url.scheme == "http" and not (mapping.allow_plain_http or is_loopback(address)):
        raise InputError(
            f"{url.origin()}: plain HTTP would expose the token. "
            "Use https, or set allow_plain_http in the mapping."
        )
    root = url.path.rstrip("/").removesuffix("/dcim/devices").removesuffix("/api")
    return url.with_path(root + _DEVICES).with_query(_ASKED_FOR).update_query(url.query)


def _login(mapping: NetBoxMapping) -> dict[str, str]:
    token = os.environ.get(mapping.token_env, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{mapping.token_env} is not a token. Export NetBox's, on one line.")
    scheme = "Bearer" if token.startswith("nbt_") else "Token"
    return {"Accept": "application/json"} | (
        {"Authorization": f"{scheme} {token}"} if token else {}
    )


def _trust(mapping: NetBoxMapping, folder: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=mapping.ca_file and folder / mapping.ca_file)
    except OSError as error:
        raise InputError(f"The mapping's ca_file: {error.strerror}. Name a PEM file.") from None


def _proxy(url: URL, mapping: NetBoxMapping) -> URL | None:
    proxy = proxy_for(url)
    if proxy is None:
        return None
    # Plain HTTP to this machine is allowed only because the token never leaves it.
    is_exposed = url.scheme == "http" and not (mapping.allow_plain_http or is_loopback(str(proxy)))
    return None if is_exposed else proxy


async def _pages(
    url: URL, headers: dict[str, str], trust: ssl.SSLContext, proxy: URL | None, wanted: list[str]
) -> dict[int, Fields]:
    server = url.with_query(None)
    devices: dict[int, Fields] = {}
    counts = set()
    async with aiohttp.ClientSession(timeout=_TIMEOUT) as http:
        while True:
            page, before = await _page(http, url, headers, trust, proxy), len(devices)
            counts.add(page.get("count"))
            if max(page.get("count") or 0, before) > MOST_ROWS:
                raise InputError(f"{server}: it has over {MOST_ROWS:,} devices. Add a filter.")
            for device in page["results"]:
                devices[device["id"]] = _wanted_of(server, _flattened(device), wanted)
            if not page.get("next"):
                break
            if len(devices) == before:
                raise InputError(
                    f"{server}: it keeps sending the same page. Check any proxy in front of it."
                )
            # Only the query is taken: behind a proxy it names another host, which gets no token.
            url = url.with_query(page["next"].partition("?")[2])
    if counts - {None, len(devices)}:
        raise InputError(f"{server}: {_CHANGED}")
    return devices


async def _page(
    http: aiohttp.ClientSession,
    url: URL,
    headers: dict[str, str],
    trust: ssl.SSLContext,
    proxy: URL | None,
) -> dict[str, Any]:
    server, body = url.with_query(None), bytearray()
    try:
        # The headers are not the session's, since aiohttp sends those to a proxy too.
        async with http.get(
            url, headers=headers, ssl=trust, proxy=proxy, allow_redirects=False
        ) as reply:
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > LARGEST_PAGE:
                    fix = "Add limit=100 to the address."
                    raise InputError(f"{server}: a page is over {LARGEST_PAGE >> 20} MiB. {fix}")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise InputError(f"{server}: {_no_answer(error, proxy)}") from None
    if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise InputError(
            f"{server}: it answered {reply.status}. Export a token that may view devices, "
            "as NETBOX_TOKEN or as the mapping's token_env."
        )
    if reply.status != HTTPStatus.OK:
        said = body[:200].decode(errors="replace") if reply.status == HTTPStatus.BAD_REQUEST else ""
        raise InputError(f"{server}: it answered {reply.status} {said}. Check the address.")
    try:
        page: dict[str, Any] = json.loads(body)
        has_ids = all(isinstance(device["id"], int) for device in page["results"])
        is_counted = isinstance(page.get("count"), int | None)
        if has_ids and is_counted and isinstance(page.get("next"), str | None):
            return page
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise InputError(f"{server}: the reply is not a page of devices. Check the address.")


def _no_answer(error: Exception, proxy: URL | None) -> str:
    why = str(error) or "it timed out"
    if proxy is None:
        return f"no answer ({why}). Check the address and ca_file."
    if isinstance(error, aiohttp.ClientResponseError):  # its text may have the proxy's password
        why = f"it answered {error.status}"
    return (
        f"no answer through the proxy {proxy.origin()} ({why}). "
        "Check the address, ca_file and the proxy, or add NetBox's host to NO_PROXY."
    )


def _flattened(device: dict[str, Any]) -> Fields:
    custom = device.get("custom_fields")
    custom = custom if isinstance(custom, dict) else {}
    role = device.get("role") or device.get("device_role")  # the latter before NetBox 3.6
    also = {"role": role, "ip_address": device.get("primary_ip")}
    also["role_slug"] = column_name(str(role.get("slug", ""))) if isinstance(role, dict) else ""
    model = device.get("device_type")
    as_exported = {
        h: device[f] for f, headings in HEADINGS.items() if f in device for h in headings
    }
    as_exported["manufacturer"] = model.get("manufacturer") if isinstance(model, dict) else None
    everything = (
        as_exported | custom | {f"cf_{key}": value for key, value in custom.items()} | device | also
    )
    return {column_name(key): _text(value) for key, value in everything.items()}


def _text(value: object) -> str:
    if isinstance(value, dict):
        value = next((value[key] for key in _NAMED_BY if value.get(key)), value)
    if isinstance(value, list | dict):
        return Several(json.dumps(value)) if value else ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a position
    return "" if value is None else str(value).strip()


def _wanted_of(server: URL | str, fields: Fields, wanted: list[str]) -> Fields:
    for name in wanted:
        if name not in fields:
            raise InputError(f"{server}: a device has no field {name!r}. {suggest(name, fields)}")
    kept = {name: fields.get(name, "") for name in (*wanted, "role_slug", "serial", "status")}
    return kept | {name: sys.intern(str(kept[name])) for name in _REPEATING if name in kept}
