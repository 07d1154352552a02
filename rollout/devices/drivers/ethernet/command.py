"""Drive a switch through the site's own program, which is run as `COMMAND VERB NAME [IMAGE]`."""

import json
import time

from rollout.devices.drivers.ethernet.base import Lease, SwitchImage, reading_of
from rollout.devices.errors import (
    LeaseExpiredError,
    NoAnswerError,
    SiteError,
    UnsupportedDeviceError,
)
from rollout.devices.transport.access import Access
from rollout.devices.transport.commands import run_command
from rollout.devices.transport.http import quote
from rollout.model.ethernet import OS, Switch, SwitchReading

_FIELDS = ("version", "drained", "gbps", "links_up", "sessions_up")
_READ_SECONDS = 60.0  # real ones, as for a request to an API


class SiteCommand:
    """This implements `SwitchDriver`."""

    def __init__(self, access: Access, switch: Switch) -> None:
        self._access, self._switch = access, switch
        self._deadlines, self._clock = access.site.ethernet.deadlines, access.home.clock

    async def read(self) -> SwitchReading:
        output = await self._run("read", None, _READ_SECONDS)
        try:
            found = json.loads(output)
            return reading_of({key: found[key] for key in _FIELDS})
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UnsupportedDeviceError(
                f"ethernet.command must print a JSON object with {', '.join(_FIELDS)} for `read`, "
                f"and printed {quote(self._access.keyring.scrub(output))!r}"
            ) from None

    async def stage(self, image: SwitchImage, lease: Lease) -> None:
        await self._run("stage", lease, self._clock.real_timeout(self._deadlines.stage), image)

    async def drain(self, lease: Lease) -> None:
        await self._run("drain", lease, self._clock.real_timeout(self._deadlines.drain))

    async def arm(self, image: SwitchImage, lease: Lease) -> None:
        """Do nothing, since `activate` both arms and restarts."""

    async def restart(self, image: SwitchImage, lease: Lease) -> None:
        await self._run("activate", lease, self._clock.real_timeout(self._deadlines.restart), image)

    async def undrain(self, lease: Lease) -> None:
        await self._run("undrain", lease, self._clock.real_timeout(self._deadlines.drain))

    async def _run(
        self, verb: str, lease: Lease | None, seconds: float, image: SwitchImage | None = None
    ) -> str:
        access, switch = self._access, self._switch
        if not (program := access.site.ethernet.command):
            raise SiteError("it needs `ethernet.command` in site.yaml")
        values = {"verb": verb, "switch": switch.name, "os_address": switch.os or ""}
        if image:
            values |= {"image": str(image.path.resolve()), "version": image.image.expect[OS][0]}
        argv = [*program, "{verb}", "{switch}", *["{image}"] * bool(image)]
        async with access.command_slots(verb == "read"):
            if lease and await lease() < time.monotonic():
                raise LeaseExpiredError
            hidden, folder = access.keyring.variables, access.home.path
            ran = await run_command(argv, values, seconds, folder, hidden, verb != "read")
        if ran.failure:
            said = access.keyring.scrub(ran.errors or ran.output).strip().rpartition("\n")[2]
            error = SiteError if ran.could_not_run else NoAnswerError
            raise error(f"ethernet.command {verb} {ran.failure}" + f": {quote(said)}" * bool(said))
        return ran.output
