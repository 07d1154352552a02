"""Makes a site's calls through its HTTP API, with the same results and errors as local ones."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from pydantic_core import to_jsonable_python
from yarl import URL

from rollout.files.home import Home
from rollout.files.proxies import proxy_for
from rollout.http.errors import FilesNeeded, from_reply
from rollout.http.routes import NEED_A_REVISION, ROUTE_OF, STREAM, UPLOAD_PATH
from rollout.http.signatures import Signature, load, signature_of
from rollout.model.device import is_secure
from rollout.model.errors import (
    FailedError,
    Forbidden,
    Invalid,
    NotFound,
    Unauthenticated,
    Unavailable,
)
from rollout.service.arguments import Method, bound_arguments
from rollout.service.context import Context
from rollout.service.roles import Principal, Role

# A call may take hours, but the server sends a line every second. A large plan can delay that.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=120)
_SERVER_MAY_RESTART_FOR = 60.0  # seconds, during which `--wait` keeps trying


class _NoReply(Unavailable):
    """The server could not be reached, or went away before it had answered."""

    was_sent = True


class RemoteContext(Context):
    """Sends each use case to the server, and opens nothing on this machine."""

    def __init__(self, url: str, token: str, runner: asyncio.Runner | None) -> None:
        super().__init__(Home(), Principal("remote", Role.VIEWER), runner)
        self._url, token = _server_url(url), token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise Unauthenticated(
                f"{self._url} needs a token. Export it on one line as ROLLOUT_TOKEN, or unset "
                "ROLLOUT_URL to work on this machine."
            )
        self._headers = {"Authorization": f"Bearer {token}", "Accept": STREAM}

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return ssl.create_default_context()  # aiohttp's own has read SSL_CERT_FILE at its import

    async def call(self, action: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if action not in ROUTE_OF:
            raise Invalid(f"{action} has no route. Run it on the server, with ROLLOUT_URL unset.")
        signature, arguments = signature_of(ROUTE_OF[action]), bound_arguments(method, args, kwargs)
        if action in NEED_A_REVISION and arguments["if_revision"] is None:
            # Nobody has looked at this revision, so it must not set a gate aside.
            arguments["if_revision"] = await self._revision_of(arguments["rollout_id"])
            arguments["override_gate"] = False
        if action == "rollouts.wait":
            return await self._send_through_restarts(signature, arguments)
        if signature.files:
            return await self._send_with_files(signature, arguments)
        try:
            return await self._send(signature, arguments)
        except _NoReply as error:
            if action != "halt.place":
                raise
            raise Unavailable(
                f"{error} Nothing was halted. Run `rollout halt` on the server, which needs no API."
            ) from None

    async def _revision_of(self, rollout_id: str) -> int:
        asked = {"rollout_id": rollout_id, "with_phases": False}
        try:
            status = await self._send(signature_of(ROUTE_OF["rollouts.status"]), asked)
        except (NotFound, Forbidden):
            return 0  # so that the call itself is refused, in its own words
        return int(status.revision)

    async def _send_with_files(self, signature: Signature, arguments: dict[str, Any]) -> Any:
        """Upload only what the server asks for. It checks the caller's role before it asks."""
        from rollout.http.outgoing_files import outgoing_files  # which loads every file format

        contents = await outgoing_files(signature, arguments)
        try:
            return await self._send(signature, arguments)
        except FilesNeeded as needed:
            for sha256 in needed.files:
                content, path = contents[sha256], UPLOAD_PATH.format(sha256=sha256)
                with content.open("rb") if isinstance(content, Path) else BytesIO(content) as file:
                    async with self._request("PUT", path, data=file, expect100=True):
                        pass
        return await self._send(signature, arguments)

    async def _send_through_restarts(self, signature: Signature, arguments: dict[str, Any]) -> Any:
        gives_up = 0.0
        while True:
            try:
                return await self._send(signature, arguments)
            except _NoReply as error:
                if error.was_sent:
                    gives_up = time.monotonic() + _SERVER_MAY_RESTART_FOR
                elif not gives_up:
                    raise
                elif time.monotonic() > gives_up:
                    raise FailedError(f"{error} The rollout itself is not affected.") from None
            await asyncio.sleep(0.5)

    async def _send(self, signature: Signature, arguments: Mapping[str, Any]) -> Any:
        route = signature.route
        path = route.path.format_map({k: _segment(k, arguments[k]) for k in signature.in_path})
        given = to_jsonable_python(_encodable(signature.to_request(arguments)))
        if route.only_reads and given:
            path += "?" + urlencode(given, doseq=True)
        try:
            body = None if route.only_reads else given
            async with self._request(route.method, path, json=body) as reply:
                async for line in _lines(reply):
                    if "result" in line:
                        return signature.load(line["result"] | line["view_fields"])
                    if "error" in line:
                        raise from_reply(line)
                    values = map(load, signature.updates[line["update"]], line["values"])
                    arguments[f"on_{line['update']}"](*values)
            raise _NoReply(f"{self._url}: the server stopped before it had answered.")
        except _NoReply as error:
            if route.only_reads or not error.was_sent:
                raise
            raise FailedError(
                f"{error} The command may have been carried out. See `rollout log`."
            ) from None

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a reply that is a success, or raise the error that it describes."""
        url = URL(self._url + path, encoded=True)
        # The headers are not the session's, since aiohttp sends those to a proxy too.
        options |= {"headers": self._headers, "allow_redirects": False}
        if url.scheme == "https":
            options |= {"proxy": proxy_for(url), "ssl": self._trust}
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT) as http,
                http.request(method, url, **options) as reply,
            ):
                if reply.content_type != STREAM and reply.status != 204:
                    raise await self._error_in(reply)
                yield reply
        except aiohttp.ClientConnectorCertificateError as error:
            raise Unavailable(
                f"{self._url}: {error.certificate_error}. If your site has its own certificate "
                "authority, set SSL_CERT_FILE to its PEM file."
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            is_proxy = isinstance(error, aiohttp.ClientHttpProxyError)  # its text has its password
            why = "the proxy refused" if is_proxy else str(error) or "it timed out"
            failure = _NoReply(f"{self._url}: no answer ({why}). Check that `rollout api` is up.")
            unsent = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
            failure.was_sent = not (is_proxy or isinstance(error, unsent) or method == "PUT")
            raise failure from None

    async def _error_in(self, reply: aiohttp.ClientResponse) -> Exception:
        try:
            return from_reply(json.loads(await reply.read()))
        except ValueError:
            said = f"{self._url}: it answered {reply.status}, but not as `rollout api` does."
        if reply.status not in (502, 503, 504):
            return Unavailable(f"{said} Check ROLLOUT_URL, and any proxy in front of the server.")
        failure = _NoReply(f"{said} Check that it is up behind its proxy.")
        failure.was_sent = reply.method == "POST"  # a proxy doesn't say how far it got
        return failure


def _server_url(written: str) -> str:
    try:
        url = URL(written)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.user or url.query or url.password:
        raise Invalid("Write ROLLOUT_URL like https://rollout.example, with no login in it.")
    if not is_secure(str(url)):
        raise Invalid(f"{url}: plain HTTP would expose the token. Use https, or an SSH tunnel.")
    return str(url.with_fragment(None)).rstrip("/")


def _segment(name: str, value: str) -> str:
    if not value:
        raise NotFound(f"The {name.replace('_', ' ')} is empty. Give one.")
    return quote(_encodable(value), safe="")


def _encodable(value: Any) -> Any:
    """Spell out the bytes in a command's arguments that are not UTF-8, which JSON can't carry."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _encodable(each) for key, each in value.items()}
    return list(map(_encodable, value)) if isinstance(value, list) else value


async def _lines(reply: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Yield the stream's documents. A line can be longer than aiohttp's own reader allows."""
    line = bytearray()
    async for chunk in reply.content.iter_any():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line += end
            if line:
                yield json.loads(line)
            line.clear()
        line += rest
