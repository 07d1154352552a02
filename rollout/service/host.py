"""Holds what the callers of one HTTP server share: the database, and the threads that use it."""

from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from rollout.db import replies, tokens
from rollout.files.home import Home
from rollout.model.documents.tokens import Token
from rollout.model.errors import InputError
from rollout.service.calling import Async
from rollout.service.context import Context
from rollout.service.resource import public_errors
from rollout.service.roles import Principal
from rollout.service.site import Site

TOKEN_PREFIX, digest_of = tokens.PREFIX, tokens.digest_of

# With the live page's two, they stay within the database's 20 connections. Logins, `halt` and
# `pause` have threads of their own, so that they never queue behind plans and imports.
_THREADS, _URGENT_THREADS = 10, 8


class Host:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._threads = ThreadPoolExecutor(_THREADS)
        self._urgent_threads = ThreadPoolExecutor(_URGENT_THREADS)
        self._own = Context(home, Principal.local(), threads=self._urgent_threads)
        with public_errors():
            self._database = self._own.database

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._urgent_threads.shutdown(cancel_futures=True)
        self._own.close()

    def site(
        self, principal: Principal, is_urgent: bool = False, records_refusals: bool = True
    ) -> Site[Async]:
        """Open the site for one call. Like a command, it reads site.yaml afresh."""
        context = self._context(principal, is_urgent)
        context.records_refusals = records_refusals
        return Site(context)

    def _context(self, principal: Principal, is_urgent: bool = False) -> Context:
        threads = self._urgent_threads if is_urgent else self._threads
        return Context(Home(self.home.path), principal, database=self._database, threads=threads)

    async def find_token(self, digest: str) -> Token | None:
        with public_errors():
            return await self._own.read(tokens.find_token, digest)

    async def record_refusal(
        self, principal: Principal, action: str, subject: str, error: InputError
    ) -> None:
        await self._context(principal).record_refusal(action, subject, error)

    async def once(
        self, principal: Principal, key: str, request: str, call: Callable[[], Awaitable[str]]
    ) -> str:
        """Make a call and return its reply, unless this key has had a reply to this request."""
        context, caller = self._context(principal), principal.name
        with public_errors():
            if earlier := await context.write(replies.claim, caller, key, request):
                return earlier
            try:
                reply = await call()
            except InputError:
                await context.write(replies.release, caller, key)
                raise
            await context.write(replies.store, caller, key, reply)
            return reply
