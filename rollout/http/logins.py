"""Finds out who is calling, from a token of ours, an OIDC token or the page's cookie."""

import asyncio
from contextlib import suppress

from cachetools import TTLCache

from rollout.clock import utc_now
from rollout.files.home import Home
from rollout.files.site import ApiSettings
from rollout.http import oidc
from rollout.http.sessions import Caller, Sessions
from rollout.model.errors import Forbidden, InputError, Unauthenticated
from rollout.service.host import TOKEN_PREFIX, Host, digest_of
from rollout.service.roles import Principal, Role

_UNKNOWN = "The token is not valid. Check it, or ask an admin to run `rollout token create`."
_RECORD_AGAIN_AFTER = 600  # seconds; a script with a dead token must not flood the command log


class Logins:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.sessions = Sessions(host.home)
        self.settings: ApiSettings = host.home.site.api
        self._recorded: TTLCache[tuple[str, str], None] = TTLCache(10_000, _RECORD_AGAIN_AFTER)

    async def by_token(self, token: str, action: str) -> Caller:
        if not token:
            raise Unauthenticated("Send a token, in the header `Authorization: Bearer TOKEN`.")
        if not token.isascii():
            raise Unauthenticated(_UNKNOWN)
        if token.startswith(TOKEN_PREFIX):
            return await self._by_digest(digest_of(token), action)
        if token.count(".") != 2:
            raise Unauthenticated(_UNKNOWN)
        return await self._by_oidc(token, action)

    async def by_cookie(self, cookie: str, action: str) -> Caller:
        caller = self.sessions.read(cookie.encode("ascii", "replace").decode())
        await self.check_again(caller, action)
        return caller

    async def check_again(self, caller: Caller, action: str) -> None:
        """Raise Unauthenticated if the caller's token has expired or been revoked since."""
        if caller.digest:
            await self._by_digest(caller.digest, action)
        elif caller.expires_at <= utc_now():
            raise Unauthenticated("The token has expired. Sign in again.")

    async def _by_digest(self, digest: str, action: str) -> Caller:
        token = await self._host.find_token(digest)
        if token is None:
            raise Unauthenticated(_UNKNOWN)
        caller = Caller.with_token(token, digest)
        if token.state == "valid":
            return caller
        ended = "was revoked" if token.revoked_at else "expired"
        when = f"{token.revoked_at or token.expires_at:%Y-%m-%d %H:%M} UTC"
        error = Unauthenticated(f"{token.name}'s token {ended} at {when}. Ask for a new one.")
        raise await self._on_record(token.name, action, error)

    async def _by_oidc(self, token: str, action: str) -> Caller:
        home = self._host.home
        with suppress(InputError):  # a mistake in site.yaml must not stop anyone from halting
            self.settings = Home(home.path).site.api
        if (settings := self.settings.oidc) is None:
            raise Unauthenticated(_UNKNOWN)
        ca_file = settings.ca_file and home.resolve(settings.ca_file)
        claims = await asyncio.to_thread(oidc.verify, token, settings, ca_file)
        name = oidc.name_in(claims, settings)
        if principals := oidc.principals_of(name, claims, settings):
            return Caller(principals, oidc.expiry_of(claims))
        error = Forbidden(f"{name} is in none of api.oidc.groups. Ask to be added to one.")
        raise await self._on_record(name, action, error)

    async def _on_record(self, name: str, action: str, error: InputError) -> InputError:
        if (name, action) not in self._recorded:
            self._recorded[name, action] = None
            await self._host.record_refusal(Principal(name, Role.VIEWER), action, "", error)
        return error
