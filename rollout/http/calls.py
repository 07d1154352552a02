"""Runs a use case for a request, and answers with one JSON document or with a stream of them.

A call runs as a task of its own. If its caller goes away, a read is cancelled, but a change is
carried through, so that it is never left written and its workflow not woken.
"""

import asyncio
import hashlib
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import structlog
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json, to_jsonable_python

from rollout.http.errors import TooManyRequests, to_reply
from rollout.http.logins import Logins
from rollout.http.paging import Pager
from rollout.http.routes import STREAM, URGENT
from rollout.http.sessions import Caller
from rollout.http.signatures import Signature, view_fields
from rollout.http.uploads import Uploads
from rollout.model.errors import FailedError, Forbidden, InputError, Invalid, Unavailable, suggest
from rollout.service.host import Host

log = structlog.get_logger(__name__)

Reply = dict[str, Any]  # the last line of a stream: a `result`, and its `view_fields`

_TICK = 1.0  # seconds between looks at the caller's token and connection
_MOST_AT_ONCE = 32  # calls for each caller
_MOST_BEHIND = 8  # updates that a slow reader may have waiting, before some are left out
_REPLACED_BY_THE_NEXT = ("status", "progress")
_LONGEST_KEY = 200


class Calls:
    def __init__(self, host: Host, logins: Logins, uploads: Uploads) -> None:
        self._host, self._logins, self._uploads = host, logins, uploads
        self._pager = Pager()
        self._running: dict[asyncio.Task[Reply], str] = {}  # with each one's caller
        self.is_stopping = False

    async def finish(self) -> None:
        """Wait for the changes that are still being carried out."""
        await asyncio.gather(*self._running, return_exceptions=True)

    async def answer(
        self, signature: Signature, request: Request, given: dict[str, Any]
    ) -> Response:
        caller, action = request.state.caller, signature.route.action
        is_stream = STREAM in request.headers.get("accept", "")
        if action not in URGENT and Counter(self._running.values())[caller.name] >= _MOST_AT_ONCE:
            raise TooManyRequests(f"You have {_MOST_AT_ONCE} requests running. Let one end first.")
        arguments, updates = signature.to_call(given), asyncio.Queue[bytes]()
        self._uploads.require(arguments)
        if is_stream:
            arguments |= _senders(signature, given.get("updates", ()), updates)
        elif given.get("updates"):
            raise Invalid(f"updates: only a stream has them. Send `Accept: {STREAM}`.")
        elif "warning" in signature.updates:
            arguments |= _senders(signature, ["warning"], updates)
        work = partial(self._call, signature, caller, arguments)
        key = request.headers.get("idempotency-key")
        if signature.is_paged and not is_stream:
            work = partial(self._page, signature, caller, arguments, given)
        # A new token must not be stored, and an urgent call must not wait for the write lock.
        elif key and not (signature.route.only_reads or action in {*URGENT, "tokens.create"}):
            work = partial(self._call_once, work, caller, key, to_json([action, given]))
        task = asyncio.create_task(work())
        self._running[task] = caller.name
        task.add_done_callback(self._ended)
        lines = self._follow(task, updates, signature, request)
        if is_stream:
            return StreamingResponse(
                _stream(task, lines), media_type=STREAM, headers={"X-Accel-Buffering": "no"}
            )
        warnings = [json.loads(line)["values"][0] async for line in lines if line.strip()]
        document = task.result()["result"] | ({"warning": warnings[-1]} if warnings else {})
        return Response(await asyncio.to_thread(_encode, document), media_type="application/json")

    def _ended(self, task: "asyncio.Task[Reply]") -> None:
        del self._running[task]
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, InputError | FailedError):
            log.error("a call failed", exc_info=error)

    async def _follow(
        self,
        task: "asyncio.Task[Reply]",
        updates: "asyncio.Queue[bytes]",
        signature: Signature,
        request: Request,
    ) -> AsyncIterator[bytes]:
        """Yield a call's updates until it ends, and an empty line each second."""
        route, next_look = signature.route, time.monotonic() + _TICK
        task.add_done_callback(lambda _: updates.put_nowait(b""))
        try:
            while True:
                with suppress(TimeoutError):
                    if not (line := await asyncio.wait_for(updates.get(), _TICK)):
                        return
                    yield line
                if time.monotonic() < next_look:
                    continue
                next_look = time.monotonic() + _TICK
                if await request.is_disconnected() or (self.is_stopping and route.only_reads):
                    raise _Interrupted("The server is stopping. Ask again.")
                if route.only_reads:  # a change was allowed when it began, and goes on
                    with suppress(Unavailable, FailedError):  # a wait outlasts a database restart
                        await self._logins.check_again(request.state.caller, route.action)
                yield b"\n"
        finally:
            if route.only_reads:
                task.cancel()

    async def _result(self, signature: Signature, caller: Caller, arguments: dict[str, Any]) -> Any:
        """Call the use case in the caller's lowest role that allows it, which has most fabrics."""
        action = signature.route.action
        *lower, highest = (each for each in caller.principals if each.may(action))
        with self._uploads.as_paths(arguments) as (local, renamed):
            for principal in (*lower, highest):
                site = self._host.site(principal, action in URGENT, principal is highest)
                try:
                    result = await attrgetter(action)(site)(**local)
                    break
                except Forbidden:
                    if principal is highest:
                        raise
        if signature.files and getattr(result, "warnings", None):
            result.warnings = list(map(renamed, result.warnings))
        return result

    async def _call(self, signature: Signature, caller: Caller, arguments: dict[str, Any]) -> Reply:
        result = await self._result(signature, caller, arguments)
        document = await asyncio.to_thread(signature.dump, result)
        return {"result": document, "view_fields": view_fields(result)}

    async def _page(
        self, signature: Signature, caller: Caller, arguments: dict[str, Any], given: dict[str, Any]
    ) -> Reply:
        asked = repr((caller.principals, signature.route, signature.to_call(given)))
        read = partial(self._result, signature, caller, arguments)
        items, cursor = await self._pager.page(asked, given["cursor"], given["page_size"], read)
        return {"result": signature.dump(items) | ({"next": cursor} if cursor else {})}

    async def _call_once(
        self, work: Callable[[], Any], caller: Caller, key: str, request: bytes
    ) -> Reply:
        if len(key) > _LONGEST_KEY:
            raise Invalid(f"Idempotency-Key: it is over {_LONGEST_KEY} characters. Use a UUID.")

        async def call() -> str:
            return json.dumps(await work())

        digest = hashlib.sha256(request).hexdigest()
        return dict(json.loads(await self._host.once(caller.principals[-1], key, digest, call)))


class _Interrupted(Unavailable):
    """The caller has gone, or the server is stopping."""


async def _stream(task: "asyncio.Task[Reply]", lines: Any) -> AsyncIterator[bytes]:
    """Yield a call's updates, and then its result or its error."""
    try:
        async with aclosing(lines):
            async for line in lines:
                yield line
        last = task.result()
    except _Interrupted:
        return  # with no last line, which tells a client that waits to connect again
    except Exception as error:
        status, problem = to_reply(error)
        last = problem | {"status": status}
    yield await asyncio.to_thread(_encode, last) + b"\n"


def _senders(
    signature: Signature, wanted: list[str], updates: "asyncio.Queue[bytes]"
) -> dict[str, Callable[..., None]]:
    """Return the callbacks that put these kinds of update in the queue."""

    def send(name: str, *values: Any) -> None:
        if name not in _REPLACED_BY_THE_NEXT or updates.qsize() < _MOST_BEHIND:
            update = {"update": name, "values": to_jsonable_python(values)}
            updates.put_nowait(_encode(update) + b"\n")

    for name in set(wanted) - signature.updates.keys():
        raise Invalid(f"updates: unknown {name!r}. {suggest(name, signature.updates)}")
    return {f"on_{name}": partial(send, name) for name in wanted}


def _encode(document: object) -> bytes:
    return json.dumps(document).encode()
