"""Admits a request or refuses it, before its body is read."""

import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any
from urllib.parse import unquote

from fastapi import Request, Response
from fastapi.routing import APIRoute
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter
from starlette.types import Message

from rollout.files.limits import LARGEST_REQUEST, LARGEST_UPLOAD
from rollout.http.errors import TooLarge, TooManyRequests
from rollout.http.logins import Logins
from rollout.http.routes import URGENT
from rollout.http.sessions import COOKIE, Caller
from rollout.model.errors import Forbidden, Unauthenticated
from rollout.service.host import Host

# The routes that need no token. Every other one must be named after an action in the role table.
PUBLIC = frozenset({"sign_in", "sign_out", "health"})


class Guard:
    """Checks a request's token, its caller's rate of requests, and their role."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.logins = Logins(host)
        self._limiter = FixedWindowRateLimiter(MemoryStorage())

    async def admit(self, request: Request, action: str) -> None:
        """Refuse the request, or else put its `caller` and their `site` in its state."""
        caller = await self.counting_failures(request, self._identify(request, action))
        request.state.caller, principal = caller, caller.principals[-1]
        if action not in URGENT or not principal.may(action):
            self._count("caller", caller.name)
        try:
            principal.authorize(action)
        except Forbidden as error:
            subject = " ".join(request.path_params.values())
            await self._host.record_refusal(principal, action, subject, error)
            raise
        request.state.site = self._host.site(caller.principals[0])

    async def counting_failures(self, request: Request, login: Awaitable[Caller]) -> Caller:
        """Limit failed logins by address. A valid token from the same address still works."""
        try:
            return await login
        except Forbidden:
            self._count("address", request.client.host if request.client else "")
            raise

    async def _identify(self, request: Request, action: str) -> Caller:
        scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() == "bearer" or not action.startswith("pages."):
            return await self.logins.by_token(token.strip() * (scheme.lower() == "bearer"), action)
        # Only the pages take a cookie, so another site can't make a browser change anything.
        if cookie := request.query_params.get("session") or request.cookies.get(COOKIE):
            return await self.logins.by_cookie(cookie, action)
        raise Unauthenticated("Sign in to see the fleet.")

    def _count(self, *whose: str) -> None:
        most = self.logins.settings.requests_per_minute
        if not self._limiter.hit(limit := RateLimitItemPerMinute(most), *whose):
            resets_at = self._limiter.get_window_stats(limit, *whose).reset_time
            seconds = max(math.ceil(resets_at - time.time()), 1)
            raise TooManyRequests(
                f"That is over {most:,} requests in a minute (api.requests_per_minute). "
                f"Try again in {seconds} s. `halt` and `pause` still work.",
                seconds,
            )


class GuardedRoute(APIRoute):
    """Puts the guard in front of a route, whose name is the action that it needs."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            # Routes match the path as it was sent, so that a name may hold a `/`.
            request.path_params.update({k: unquote(v) for k, v in request.path_params.items()})
            if self.name not in PUBLIC:
                await request.app.state.guard.admit(request, self.name)
            is_upload = self.name == "files.upload"
            request = _with_size_limit(request, LARGEST_UPLOAD if is_upload else LARGEST_REQUEST)
            if not is_upload:
                await request.body()  # here, since FastAPI would hide the reason for a refusal
            response = await handle(request)
            if self.name.startswith("pages.") and "session" in request.query_params:
                keep_signed_in(request, response, request.state.caller)
            return response

        return guarded


def keep_signed_in(request: Request, response: Response, caller: Caller) -> None:
    response.set_cookie(
        COOKIE,
        request.app.state.guard.logins.sessions.issue(caller),
        expires=caller.expires_at,
        secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
        httponly=True,
        samesite="lax",  # so that a link in a chat message opens the page
    )


def _with_size_limit(request: Request, most: int) -> Request:
    size = f"{most >> 30} GiB" if most >> 30 else f"{most >> 20} MiB"
    refusal = TooLarge(f"The request is over {size}. Make it smaller.")
    if int(request.headers.get("content-length", 0)) > most:
        raise refusal
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > most:
            raise refusal
        return message

    # `curl -d` calls its JSON a form. No route reads this header for anything else.
    headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
    request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
    return Request(request.scope, receive)
