"""Remember which logins each device has refused, because repeating one locks the account."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Protocol

from rollout.clock import utc_now
from rollout.devices.errors import LoginError
from rollout.devices.transport.credentials import Login
from rollout.model.values import format_duration

# The strictest lock-out that we know of takes three failures, so a second try is free.
_FREE_REFUSALS = 1
# After that the wait doubles each time. It starts past the usual window for counting failures.
_FIRST_WAIT, _LONGEST_WAIT = timedelta(minutes=10), timedelta(hours=24)


@dataclass(frozen=True)
class Refusal:
    """Says how often a device has refused one login since it last took any."""

    count: int
    at: datetime

    @property
    def next_try(self) -> datetime:
        if self.count <= _FREE_REFUSALS:
            return self.at
        doublings = min(self.count - _FREE_REFUSALS - 1, 10)
        return self.at + min(_FIRST_WAIT * 2**doublings, _LONGEST_WAIT)


class RefusalStore(Protocol):
    """A store shares refusals among all of a site's commands and workers."""

    async def refusals(self, address: str) -> dict[str, Refusal]:
        """Return what the device at this address has refused, by each login's digest."""

    async def record(self, address: str, login: str) -> None: ...

    async def forget(self, address: str) -> None: ...


class LoginRecord:
    """This applies the store to one service of one device. With no store, it does nothing."""

    def __init__(self, store: RefusalStore | None, address: str) -> None:
        self._store, self._address = store, address
        self._has_refused = False

    async def check(self, login: Login) -> Login:
        """Return the login, or raise LoginError if the device has refused it too recently."""
        known = await self._store.refusals(self._address) if self._store else {}
        self._has_refused = bool(known)
        refusal = known.get(await login.digest()) if known else None
        if refusal and (wait := (refusal.next_try - utc_now()).total_seconds()) > 0:
            raise LoginError(
                f"it has refused our username and password {refusal.count} times, so they are not "
                f"sent again for {format_duration(wait // 60 * 60 + 60)}. Correct the login in "
                "site.yaml, or fix the device and run `rollout inventory scan --retry-logins`."
            )
        return login

    async def record(self, login: Login, was_accepted: bool) -> None:
        if self._store and not was_accepted:
            await self._store.record(self._address, await login.digest())
        elif self._store and self._has_refused:
            self._has_refused = False
            await self._store.forget(self._address)
