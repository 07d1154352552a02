"""HTTP to one BMC."""

import base64
import json
import ssl
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp.abc import AbstractStreamWriter

from rollout.devices.errors import DeviceError, LoginError, NoAnswerError, RefusedError
from rollout.model.device import base_url, is_loopback

Resource = dict[str, Any]

# Real seconds. The slowest GET measured on a real tray took 3 s; NVIDIA allows an upload 900.
_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)
_UPLOAD_TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=10)
LARGEST_REPLY = 8 * 2**20
_LONGEST_QUOTE = 300


@dataclass(frozen=True)
class Access:
    """How a site's BMCs are reached."""

    session: aiohttp.ClientSession
    username: str
    password: str = field(repr=False)
    tls: ssl.SSLContext | bool
    allow_plain_http: bool


@dataclass(frozen=True)
class Reply:
    body: Resource
    location: str | None


class _LeasedJson(aiohttp.BytesPayload):
    """Checks the lease once connected, which is the last moment at which a send can be stopped."""

    def __init__(self, body: Resource, lease_until: float) -> None:
        super().__init__(json.dumps(body).encode(), content_type="application/json")
        self._lease_until = lease_until

    def _check_lease(self) -> None:
        if time.monotonic() > self._lease_until:
            raise ConnectionAbortedError("its lease ran out before the request could be sent")

    async def write(self, writer: AbstractStreamWriter) -> None:
        self._check_lease()
        await super().write(writer)

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        self._check_lease()
        await super().write_with_length(writer, content_length)


def dig(resource: object, *keys: str) -> Any:
    """A nested value, or None where a device has left out a level or put something else there."""
    for key in keys:
        resource = resource.get(key) if isinstance(resource, dict) else None
    return resource


def text_at(resource: object, *keys: str) -> str | None:
    value = dig(resource, *keys)
    return (value.strip() or None) if isinstance(value, str) else None


def objects_at(resource: object, *keys: str) -> list[Resource]:
    value = dig(resource, *keys)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def message_id(message: Resource) -> str:
    """The last segment alone, since registry versions vary."""
    return (text_at(message, "MessageId") or "").rpartition(".")[2]


def quote(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


class Redfish:
    """Basic authentication on every request: sessions leak, and a BMC allows only a few."""

    def __init__(self, access: Access, address: str) -> None:
        self._access = access
        self._base = base_url(address)
        self._parts = urlsplit(self._base)
        plain = self._parts.scheme == "http"
        self._exposes_password = plain and not (access.allow_plain_http or is_loopback(self._base))
        token = base64.b64encode(f"{access.username}:{access.password}".encode()).decode()
        self._headers = {"Authorization": f"Basic {token}", "Accept": "application/json"}

    async def get(self, uri: str) -> Resource:
        body = (await self._request("GET", uri, None, _TIMEOUT)).body
        if not body:
            raise NoAnswerError(f"GET {uri}: the reply is not a JSON object")
        return body

    async def find(self, uri: str) -> Resource | None:
        """None if the device has no such resource."""
        try:
            return await self.get(uri)
        except RefusedError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def post(self, uri: str, body: Resource, lease_until: float) -> None:
        await self._request("POST", uri, _LeasedJson(body, lease_until), _TIMEOUT)

    async def upload(
        self, uri: str, parameters: Resource, path: Path, filename: str, lease_until: float
    ) -> Reply:
        """Streamed from disk with its length given, since some BMCs can't take chunks."""
        with path.open("rb") as file:
            form = aiohttp.MultipartWriter("form-data")
            first = form.append_payload(_LeasedJson(parameters, lease_until))
            first.set_content_disposition("form-data", name="UpdateParameters")
            second = form.append(file, {"Content-Type": "application/octet-stream"})
            second.set_content_disposition("form-data", name="UpdateFile", filename=filename)
            return await self._request("POST", uri, form, _UPLOAD_TIMEOUT)

    def path_of(self, link: str) -> str:
        """A device's link as a path from the Redfish root. Credentials go to no other host."""
        try:
            url, base = urlsplit(link), self._parts
        except ValueError:
            raise DeviceError(f"it gave a malformed link: {quote(link)}") from None
        path = url.path if url.path.startswith("/redfish/") else url.path.removeprefix(base.path)
        elsewhere = url.netloc and url.netloc.removesuffix(":443").lower() != base.netloc
        # Behind a gateway, `..` would lead to another device.
        if elsewhere or not path.startswith("/redfish/") or ".." in unquote(path):
            raise DeviceError(f"it gave a link that leads off the device: {quote(link)}")
        return path + (f"?{url.query}" if url.query else "")

    async def _request(
        self, method: str, uri: str, data: aiohttp.Payload | None, timeout: aiohttp.ClientTimeout
    ) -> Reply:
        if self._exposes_password:
            raise DeviceError(
                "plain HTTP would expose the password. Use https, or set bmc.allow_plain_http."
            )
        request = f"{method} {uri}"
        try:
            async with self._access.session.request(
                method,
                self._base + self.path_of(uri),
                data=data,
                headers=self._headers,
                timeout=timeout,
                ssl=self._access.tls,
                allow_redirects=False,
            ) as response:
                body = await _read_json(request, response)
        except aiohttp.ClientConnectorCertificateError as error:
            raise DeviceError(
                f"its certificate is not trusted: {error.certificate_error}. Set bmc.ca_file."
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoAnswerError(f"{request}: no answer ({str(error) or 'timed out'})") from None
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise _failure(request, response.status, body)
        return Reply(body, response.headers.get("Location"))


async def _read_json(request: str, response: aiohttp.ClientResponse) -> Resource:
    raw = bytearray()
    async for chunk in response.content.iter_any():
        raw += chunk
        if len(raw) > LARGEST_REPLY:
            raise DeviceError(f"{request}: the reply is over {LARGEST_REPLY >> 20} MiB")
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _failure(request: str, status: int, body: Resource) -> DeviceError:
    if status == HTTPStatus.UNAUTHORIZED:
        return LoginError("it refused our username and password (401). Check `bmc` in site.yaml.")
    messages = objects_at(body, "error", "@Message.ExtendedInfo")
    said = " ".join(text_at(m, "Message") or message_id(m) for m in messages)
    text = f"{request}: {status} {quote(said or text_at(body, 'error', 'message') or '')}".strip()
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
        return NoAnswerError(text)
    return RefusedError(text, status, frozenset(map(message_id, messages)))
