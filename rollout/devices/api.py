"""HTTP to one device: its BMC's Redfish, or its NVOS."""

import base64
import json
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from pydantic_core import from_json
from yarl import URL

from rollout.devices.errors import DeviceError, LapsedError, LoginError, NoAnswerError, RefusedError
from rollout.devices.keyring import Login

Resource = dict[str, Any]

# Real seconds. The slowest GET measured on a real tray took 3 s; NVIDIA allows an upload 900.
_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)
_UPLOAD_TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=10)
LARGEST_REPLY = 8 * 2**20
_LONGEST_QUOTE = 300
_ACCEPT = {"Accept": "application/json"}


REPIN = "If it was replaced run `rollout repair`, and otherwise `inventory scan --repin`."

Trust = ssl.SSLContext | aiohttp.Fingerprint | bool


class Reply(NamedTuple):
    body: Resource
    location: str | None
    text: str = ""  # a short reply that is not a JSON object


class _Leased(aiohttp.Payload):
    """Checks the lease once connected, which is the last moment at which a send can be stopped."""

    lease_until: float

    def _check_lease(self) -> None:
        if time.monotonic() > self.lease_until:
            raise LapsedError

    async def write(self, writer: AbstractStreamWriter) -> None:
        await self.write_with_length(writer, None)

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        self._check_lease()
        await super().write_with_length(writer, content_length)


class _LeasedJson(_Leased, aiohttp.BytesPayload):
    def __init__(self, body: Resource, lease_until: float) -> None:
        super().__init__(json.dumps(body).encode(), content_type="application/json")
        self.lease_until = lease_until


class _LeasedFile(_Leased, aiohttp.BufferedReaderPayload):
    def __init__(self, file: BufferedReader, lease_until: float) -> None:
        super().__init__(file, filename=None, content_type="application/octet-stream")
        self.lease_until = lease_until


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


class JsonApi:
    """Basic authentication on every request: sessions leak, and a BMC allows only a few."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        base: str,
        root: str,
        login: Callable[[], Awaitable[Login]],
        trust: Callable[[], Awaitable[Trust]],
        await_turn: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._http, self._await_turn = http, await_turn
        self._base, self._parts, self._root = base, urlsplit(base), root
        self._find_login, self._find_trust = login, trust
        self._login: Login | None = None
        self._headers: dict[str, str] = {}
        self._urls: dict[str, URL] = {}
        self._trust: Trust = True
        self._refused: LoginError | None = None

    async def get(self, uri: str, may_be_empty: bool = False) -> Resource:
        if self._await_turn:
            await self._await_turn()
        reply = await self._request("GET", uri, None, _TIMEOUT)
        if not reply.body and not (may_be_empty and reply.text.strip() == "{}"):
            raise NoAnswerError(f"GET {uri}: the reply is not a JSON object")
        return reply.body

    async def find(self, uri: str, may_be_empty: bool = False) -> Resource | None:
        """None if the device has no such resource."""
        try:
            return await self.get(uri, may_be_empty)
        except RefusedError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def post(self, uri: str, body: Resource, lease_until: float) -> Reply:
        return await self._request("POST", uri, _LeasedJson(body, lease_until), _TIMEOUT)

    async def patch(self, uri: str, body: Resource, etag: str | None) -> None:
        headers = {"If-Match": etag} if etag and etag.isprintable() else {}
        await self._request("PATCH", uri, aiohttp.JsonPayload(body), _TIMEOUT, headers)

    async def push(self, uri: str, path: Path, lease_until: float) -> Reply:
        with path.open("rb") as file:
            return await self._request("POST", uri, _LeasedFile(file, lease_until), _UPLOAD_TIMEOUT)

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
        """A device's link as a path from the API's root. Credentials go to no other host."""
        try:
            url, base = urlsplit(link), self._parts
        except ValueError:
            raise DeviceError(f"it gave a malformed link: {quote(link)}") from None
        path = url.path if url.path.startswith(self._root) else url.path.removeprefix(base.path)
        elsewhere = url.netloc and url.netloc.removesuffix(":443").lower() != base.netloc
        # Behind a gateway, `..` would lead to another device.
        if elsewhere or not path.startswith(self._root) or ".." in unquote(path):
            raise DeviceError(f"it gave a link that leads off the device: {quote(link)}")
        return path + (f"?{url.query}" if url.query else "")

    def _url_of(self, link: str) -> URL:
        if link not in self._urls:
            self._urls[link] = URL(self._base + self.path_of(link))
        return self._urls[link]

    async def _request(
        self,
        method: str,
        uri: str,
        data: aiohttp.Payload | None,
        timeout: aiohttp.ClientTimeout,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        if self._refused:
            raise self._refused
        if self._login is None:
            self._trust, self._login = await self._find_trust(), await self._find_login()
            self._headers = {"Authorization": f"Basic {_token(self._login)}", **_ACCEPT}
        request = f"{method} {uri}"
        try:
            async with self._http.request(
                method,
                self._url_of(uri),
                data=data,
                headers={**self._headers, **headers} if headers else self._headers,
                timeout=timeout,
                ssl=self._trust,
                allow_redirects=False,
            ) as response:
                raw = await _read(request, response)
        except aiohttp.ServerFingerprintMismatch:
            raise DeviceError(f"its certificate is not the one that was pinned. {REPIN}") from None
        except aiohttp.ClientConnectorCertificateError as error:
            why = error.certificate_error
            raise DeviceError(f"its certificate is not trusted: {why}. Check ca_file.") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            if isinstance(error.__cause__, LapsedError):
                raise LapsedError from None
            raise NoAnswerError(f"{request}: no answer ({str(error) or 'timed out'})") from None
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._refused = LoginError(
                "it refused our username and password (401). Check site.yaml."
            )
            raise self._refused
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            # An error page may echo the request.
            for secret in filter(None, (_token(self._login), self._login.password)):
                raw = raw.replace(secret.encode(), b"***")
            raise _failure(request, response.status, _parse(raw))
        body = _parse(raw)
        text = "" if body else raw[:_LONGEST_QUOTE].decode(errors="replace")
        return Reply(body, response.headers.get("Location"), text)


def _token(login: Login) -> str:
    return base64.b64encode(f"{login.username}:{login.password or ''}".encode()).decode()


async def _read(request: str, response: aiohttp.ClientResponse) -> bytearray:
    raw = bytearray()
    async for chunk in response.content.iter_any():
        raw += chunk
        if len(raw) > LARGEST_REPLY:
            raise DeviceError(f"{request}: the reply is over {LARGEST_REPLY >> 20} MiB")
    return raw


def _parse(raw: bytearray) -> Resource:
    # The first is twice as fast. The second takes a byte-order mark, or half a surrogate pair.
    for load in (from_json, json.loads):
        with suppress(ValueError, RecursionError):
            body = load(raw)
            return body if isinstance(body, dict) else {}
    return {}


def _failure(request: str, status: int, body: Resource) -> DeviceError:
    messages = objects_at(body, "error", "@Message.ExtendedInfo")
    said = " ".join(text_at(m, "Message") or message_id(m) for m in messages)
    said = said or text_at(body, "error", "message") or text_at(body, "detail") or ""
    text = f"{request}: {status} {quote(said)}".strip()
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
        return NoAnswerError(text)
    return RefusedError(text, status, frozenset(map(message_id, messages)))
