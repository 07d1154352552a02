"""Send HTTP requests to one device's JSON API: Redfish, NVUE or eAPI."""

import asyncio
import base64
import errno
import json
import math
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from pydantic_core import from_json
from yarl import URL

from rollout.devices.errors import (
    DeviceError,
    IdentityError,
    LeaseExpiredError,
    LoginError,
    NoAnswerError,
    RefusedError,
)
from rollout.devices.transport.credentials import Login

Resource = dict[str, Any]

# Real seconds. The slowest GET measured on a real tray took 3 s, so this leaves a wide margin.
_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)
# An upload may take as long as its write's deadline, so long as it keeps moving. The wait for the
# answer is longer, since the kernel may still hold megabytes that the device has yet to read.
UPLOAD_STALL = 120.0
_UPLOAD_ANSWER = 600.0
# One redirect is usual, to add a closing slash. This stops a loop.
_MOST_REDIRECTS = 5
# Just after a restart, a BMC may refuse a good password. The strictest lock-out that we know of
# is three failures within 30 s, so these are few, and are spaced by `pause_after_refusal`.
_LOGIN_ATTEMPTS = 3
# This bounds the memory that one faulty device can take from a worker.
LARGEST_REPLY = 8 * 2**20
# A device's own text is cut to this many characters, so that our messages stay readable.
_LONGEST_QUOTE = 300
# The redirects to follow, by whether the request is a GET. Only 307 and 308 promise that a POST was
# not acted on.
_REDIRECTS = {True: (301, 302, 303, 307, 308), False: (307, 308)}
_ACCEPT = {"Accept": "application/json"}
# A gateway answers with one of these for a device that it can't reach.
_GATEWAY_ERRORS = (502, 503, 504)
# Real seconds. The service root is the quickest thing that a BMC serves.
_PING_TIMEOUT = aiohttp.ClientTimeout(total=10)


REPIN = "If the device was replaced, run `rollout repair`. Otherwise run `inventory scan --repin`."

Trust = ssl.SSLContext | aiohttp.Fingerprint | bool


class Reply(NamedTuple):
    body: Resource
    location: str | None
    text: str = ""  # a short reply that is not a JSON object


class _RedirectedError(Exception):
    def __init__(self, location: str) -> None:
        self.location = location


class _StallError(TimeoutError):
    """The device stopped reading an upload."""


class _StallingWriter:
    def __init__(self, writer: AbstractStreamWriter) -> None:
        self._writer = writer

    async def write(self, chunk: bytes) -> None:
        try:
            async with asyncio.timeout(UPLOAD_STALL):
                await self._writer.write(chunk)
        except TimeoutError:
            raise _StallError from None


class _LeasedPayload(aiohttp.Payload):
    """This payload checks the lease just before it is sent, and gives up if the device stalls.

    The check comes after connecting, which is the last moment at which a send can be stopped.
    """

    lease_until = math.inf

    async def write(self, writer: AbstractStreamWriter) -> None:
        await self.write_with_length(writer, None)

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        if time.monotonic() > self.lease_until:
            raise LeaseExpiredError
        guarded = cast(AbstractStreamWriter, _StallingWriter(writer))
        await super().write_with_length(guarded, content_length)


class _Json(_LeasedPayload, aiohttp.BytesPayload):
    def __init__(self, body: Resource, lease_until: float) -> None:
        super().__init__(json.dumps(body).encode(), content_type="application/json")
        self.lease_until = lease_until


class _File(_LeasedPayload, aiohttp.BufferedReaderPayload):
    def __init__(self, file: BufferedReader, lease_until: float = math.inf) -> None:
        super().__init__(file, filename=None, content_type="application/octet-stream")
        self.lease_until = lease_until


def dig(resource: object, *keys: str) -> Any:
    """Return a nested value, or None if a level is missing or is not an object."""
    for key in keys:
        resource = resource.get(key) if isinstance(resource, dict) else None
    return resource


def text_at(resource: object, *keys: str) -> str | None:
    """Return nested text, stripped, or None if it is missing, blank or not text."""
    value = dig(resource, *keys)
    return (value.strip() or None) if isinstance(value, str) else None


def objects_at(resource: object, *keys: str) -> list[Resource]:
    """Return the objects in a nested list, skipping anything else."""
    value = dig(resource, *keys)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def message_id(message: Resource) -> str:
    """Return the last segment of a MessageId, since registry versions vary."""
    return (text_at(message, "MessageId") or "").rpartition(".")[2]


def quote(text: str) -> str:
    """Shorten a device's text for use in a message."""
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


class JsonApi:
    """This is a client for one device's JSON API. It turns every failure into a DeviceError.

    It sends Basic authentication with every request, because sessions leak and a BMC allows only a
    few. A method that takes `lease_until` raises LeaseExpiredError rather than send after that
    time.
    """

    def __init__(
        self,
        http: aiohttp.ClientSession,
        base: str,
        root: str,
        login: Callable[[], Awaitable[Login]],
        trust: Callable[[], Awaitable[Trust]],
        await_turn: Callable[[], Awaitable[None]] | None = None,
        record_login: Callable[[Login, bool], Awaitable[None]] | None = None,
    ) -> None:
        self._http, self._await_turn, self._record_login = http, await_turn, record_login
        self.heard_at = 0.0  # epoch seconds
        self.silent_since: float | None = None  # if the last request got no answer
        self._base, self._parts, self._root = base, urlsplit(base), root
        self._find_login, self._find_trust = login, trust
        self._login: Login | None = None
        self._headers: dict[str, str] = {}
        self._urls: dict[str, URL] = {}
        self._trust: Trust = True
        self._refused: LoginError | None = None
        self._refusals = 0
        # Called after a 401. It waits and returns True if the login is worth another try.
        self.pause_after_refusal: Callable[[], Awaitable[bool]] | None = None

    async def get(self, uri: str, may_be_empty: bool = False) -> Resource:
        if self._await_turn:
            await self._await_turn()
        reply = await self._following(lambda: self._request("GET", uri, None, _TIMEOUT), uri)
        if not reply.body and not (may_be_empty and reply.text.strip() == "{}"):
            raise NoAnswerError(f"GET {uri}: the reply is not a JSON object")
        return reply.body

    async def find(self, uri: str, may_be_empty: bool = False) -> Resource | None:
        """Get a resource, or return None if the device doesn't have it."""
        try:
            return await self.get(uri, may_be_empty)
        except RefusedError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def post(
        self, uri: str, body: Resource, lease_until: float, deadline: float | None = None
    ) -> Reply:
        timeout = aiohttp.ClientTimeout(deadline, sock_connect=10) if deadline else _TIMEOUT
        return await self._following(
            lambda: self._request("POST", uri, _Json(body, lease_until), timeout), uri
        )

    async def patch(
        self, uri: str, body: Resource, etag: str | None, lease_until: float = math.inf
    ) -> None:
        headers = {"If-Match": etag} if etag and etag.isprintable() else {}
        await self._following(
            lambda: self._request("PATCH", uri, _Json(body, lease_until), _TIMEOUT, headers), uri
        )

    async def push(self, uri: str, path: Path, lease_until: float, deadline: float) -> Reply:
        """Send a file as the whole body of a POST."""

        async def send() -> Reply:
            with path.open("rb") as file:
                return await self._request("POST", uri, _File(file, lease_until), _within(deadline))

        return await self._following(send, uri)

    async def upload(
        self,
        uri: str,
        parameters: Resource,
        path: Path,
        filename: str,
        lease_until: float,
        deadline: float,
    ) -> Reply:
        """Send a file and its parameters as a Redfish multipart update.

        The file is streamed from disk with its length given, since some BMCs can't take chunks.
        """

        async def send() -> Reply:
            with path.open("rb") as file:
                form = aiohttp.MultipartWriter("form-data")
                first = form.append_payload(_Json(parameters, lease_until))
                first.set_content_disposition("form-data", name="UpdateParameters")
                second = form.append_payload(_File(file))
                second.set_content_disposition("form-data", name="UpdateFile", filename=filename)
                return await self._request("POST", uri, form, _within(deadline))

        return await self._following(send, uri)

    def path_of(self, link: str) -> str:
        """Convert a device's link to a path, and raise if it leads to another host.

        This keeps our credentials from being sent anywhere else.
        """
        try:
            url, base = urlsplit(link), self._parts
        except ValueError:
            raise DeviceError(f"it gave a malformed link: {quote(link)}") from None
        path = url.path
        if base.path and path.startswith(f"{base.path}/") and not path.startswith(self._root):
            path = path.removeprefix(base.path)
        elsewhere = url.netloc and url.netloc.removesuffix(":443").lower() != base.netloc
        # Behind a gateway, `..` would lead to another device.
        if elsewhere or not path.startswith("/") or ".." in unquote(path):
            raise DeviceError(f"it gave a link that leads off the device: {quote(link)}")
        return path + (f"?{url.query}" if url.query else "")

    async def _following(self, send: Callable[[], Awaitable[Reply]], uri: str) -> Reply:
        """Follow redirects that stay on the device, and remember where they led."""
        for _ in range(_MOST_REDIRECTS):
            try:
                return await send()
            except _RedirectedError as redirect:
                here = str(self._url_of(uri)).removeprefix(self._base)
                self._urls[uri] = URL(self._base + self.path_of(urljoin(here, redirect.location)))
        raise DeviceError(
            f"{uri}: it keeps redirecting. Check its address, and whether it needs http or https."
        )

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
            raise IdentityError(
                f"its certificate is not the one that was pinned. {REPIN}"
            ) from None
        except aiohttp.ClientConnectorCertificateError as error:
            why = error.certificate_error
            raise DeviceError(f"its certificate is not trusted: {why}. Check ca_file.") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            if isinstance(error.__cause__, LeaseExpiredError):
                raise LeaseExpiredError from None
            self.silent_since = self.silent_since or time.time()
            raise NoAnswerError(f"{request}: no answer ({_in_plain_words(error)})") from None
        if response.status in _GATEWAY_ERRORS:
            self.silent_since = self.silent_since or time.time()
        else:
            self.heard_at, self.silent_since = time.time(), None
        location = response.headers.get("Location")
        if location and response.status in _REDIRECTS[method == "GET"]:
            raise _RedirectedError(location)
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._refusals += 1
            pause = self.pause_after_refusal
            if self._refusals < _LOGIN_ATTEMPTS and pause and await pause():
                raise NoAnswerError(f"{request}: it refused a login that worked before (401)")
            self._refused = LoginError(
                "it refused our username and password (401). Check its login in site.yaml."
            )
            if self._record_login:
                await self._record_login(self._login, False)
            raise self._refused
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            # An error page may echo the request.
            for secret in filter(None, (_token(self._login), self._login.password)):
                raw = raw.replace(secret.encode(), b"***")
            raise _failure(request, response.status, _parse(raw))
        body = _parse(raw)
        text = "" if body else raw[:_LONGEST_QUOTE].decode(errors="replace")
        if data or uri.strip("/").count("/") > 1:  # the service root answers without a login
            self._refusals = 0
            if self._record_login:
                await self._record_login(self._login, True)
        return Reply(body, location, text)


async def answers(http: aiohttp.ClientSession, base: str) -> bool:
    """Return whether a BMC answers at all. No login is sent, so its identity doesn't matter."""
    try:
        async with http.get(
            f"{base}/redfish/v1/", timeout=_PING_TIMEOUT, ssl=False, allow_redirects=False
        ) as response:
            return response.status not in _GATEWAY_ERRORS
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return False


def _within(deadline: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=deadline, sock_connect=10, sock_read=_UPLOAD_ANSWER)


def _in_plain_words(error: BaseException) -> str:
    """Describe a connection error for an operator. aiohttp's own messages show its internals."""
    if isinstance(error, _StallError) or isinstance(error.__cause__, _StallError):
        return f"it took none of the upload for {UPLOAD_STALL:g} s"
    match error:
        case TimeoutError():
            return "timed out"
        case aiohttp.ClientConnectorDNSError():
            return "its name is not in the DNS"
        case aiohttp.ClientSSLError():
            return f"TLS failed: {getattr(error.os_error, 'reason', None) or 'no handshake'}"
        case OSError(errno=int(number)) if number in errno.errorcode:
            return os.strerror(number).lower()
        case aiohttp.ClientConnectorError():
            return "the connection failed"
        case aiohttp.ClientConnectionError() | aiohttp.ClientPayloadError():
            return "it closed the connection"
    return "its reply is not HTTP"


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
    """Convert an error reply. After a 5xx or a 429, the request may still have taken effect."""
    messages = objects_at(body, "error", "@Message.ExtendedInfo")
    said = " ".join(text_at(m, "Message") or message_id(m) for m in messages)
    said = said or text_at(body, "error", "message") or text_at(body, "detail") or ""
    text = f"{request}: {status} {quote(said)}".strip()
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
        return NoAnswerError(text)
    return RefusedError(text, status, frozenset(map(message_id, messages)))
