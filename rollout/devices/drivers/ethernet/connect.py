"""Choose a switch's driver, and read switches with it."""

import asyncio
from collections.abc import Iterable

from rollout.devices.drivers import nvos
from rollout.devices.drivers.ethernet import eos
from rollout.devices.drivers.ethernet.base import SwitchDriver
from rollout.devices.drivers.ethernet.command import SiteCommand
from rollout.devices.drivers.ethernet.cumulus import Cumulus
from rollout.devices.errors import DeviceError, IdentityError, LoginError
from rollout.devices.transport.access import Access, Connections
from rollout.model.ethernet import Switch, SwitchObservation, SwitchReading, switch_url

_AT_ONCE = 128  # as in a scan of trays
_REFUSALS_BEFORE_STOPPING = 20  # a wrong password must not lock the account on every switch


def driver_for(access: Access, switch: Switch, pins: dict[str, str]) -> SwitchDriver:
    """Return a switch's driver. It adds a certificate that it sees first to `pins`."""
    if switch.platform == "command":
        return SiteCommand(access, switch)
    settings, clock = access.site.ethernet, access.home.clock
    connections = Connections(access, switch, switch.platform, pins)
    url = switch_url(switch.os or "", switch.platform)
    if switch.platform == "eos":
        api = connections.api("ethernet", url, eos.ROOT)
        return eos.Eos(api, settings.vrf, clock.real_timeout(settings.deadlines.stage))
    api = connections.api("ethernet", url, f"{nvos.ROOT}/")
    return Cumulus(api, lambda: clock.polls(clock.now(), 0, settings.deadlines.stage))


async def read_switch(driver: SwitchDriver, switch: Switch) -> SwitchReading:
    """Read a switch, and raise IdentityError if it is not the one on record."""
    reading = await driver.read()
    if switch.serial and reading.serial not in (None, switch.serial):
        raise IdentityError(
            f"its serial number is {reading.serial}, and not {switch.serial}. Correct its address; "
            "or if it was replaced, run `rollout inventory replace`"
        )
    return reading


async def read_switches(
    access: Access, switches: Iterable[tuple[Switch, dict[str, str]]]
) -> dict[str, SwitchObservation | str]:
    """Read switches, given with their pins. Return each one's reading, or why there is none."""
    found: dict[str, SwitchObservation | str] = {}
    queue, refusals = iter(switches), 0

    async def read() -> None:
        nonlocal refusals
        for switch, pins in queue:
            try:
                if refusals >= _REFUSALS_BEFORE_STOPPING and refusals * 2 > len(found):
                    raise LoginError("not tried, since most switches refuse our login")
                reading = await read_switch(driver_for(access, switch, pins), switch)
                found[switch.name] = SwitchObservation(switch.name, reading, pins)
            except DeviceError as error:
                found[switch.name] = str(error)
                refusals += isinstance(error, LoginError)

    await asyncio.gather(*(read() for _ in range(_AT_ONCE)))
    return found
