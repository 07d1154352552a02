"""Confirm, before the drain, that a device still offers what later phases will use.

The stored discovery is compared with what the check reads anyway, so this costs few requests.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from http import HTTPStatus

from rollout.devices.drivers.discovery import actions_of, update_service_of, with_reset_types
from rollout.devices.drivers.leaks import find_leaks, read_leaks
from rollout.devices.drivers.redfish import field_at, is_expanded, uri_of
from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.devices.transport.http import Resource
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.model import readiness
from rollout.model.discovery import Action, Leaks, same_uri
from rollout.model.errors import UnsupportedError


class StaleDiscoveryError(Exception):
    """The device no longer matches its stored discovery, so it must be discovered again."""


class _DetectorsMissingError(NoAnswerError):
    """The device lists fewer leak detectors than it did when it was discovered."""


async def with_discovery(upgrade: DeviceUpgrade, check: Callable[[bool], Awaitable[None]]) -> None:
    """Run `check` on the stored discovery. If that is stale, discover again and repeat the check.

    `check` is told whether the discovery is new.
    """
    controller = upgrade.controller if upgrade.link.is_known else None
    if controller and None not in map(controller.found.has, controller.profile.resources):
        try:
            return await check(False)
        except (StaleDiscoveryError, UnsupportedError, _DetectorsMissingError):
            pass
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
    await upgrade.with_retries(upgrade.link.discover)
    return await check(True)


def confirm_boot_state(upgrade: DeviceUpgrade, system: Resource) -> None:
    """Treat the discovery as stale if the host has powered on or booted since it was made.

    A host that was off or still booting had not yet listed its GPUs.
    """
    found = upgrade.controller.found
    has_booted_since = any(
        found.boot_shown.get(field) not in booted and field_at(system, field) in booted
        for field, booted in upgrade.controller.boot_signs
    )
    if upgrade.progress.powered_on and (not found.was_on or has_booted_since):
        raise StaleDiscoveryError


async def confirm_update_service(upgrade: DeviceUpgrade, chassis: Sequence[Resource]) -> None:
    """Treat the discovery as stale if the update service or the list of chassis has changed."""
    known = upgrade.controller.update_service
    service = await upgrade.with_retries(lambda: upgrade.redfish.get(known.uri))
    if update_service_of(service | {"@odata.id": known.uri}) != known:
        raise StaleDiscoveryError
    if set(map(uri_of, chassis)) != set(upgrade.controller.found.chassis):
        raise StaleDiscoveryError


async def confirm_power(
    upgrade: DeviceUpgrade, is_fresh: bool, cycles: bool = True, read: Sequence[Resource] = ()
) -> None:
    """Raise unless the device offers every power action that it needs, and reports no leak.

    `read` holds resources that the caller has just read, to save requests.
    """
    controller = upgrade.controller
    resets = readiness.resets_for(controller, upgrade.needed, cycles)
    for action in dict.fromkeys(reset.action for reset in resets):
        upgrade.redfish.path_of(action.uri)  # raises if it is on another host
        is_due = not (is_fresh or upgrade.progress.drained) and action in controller.found.actions
        if is_due and action not in await upgrade.with_retries(
            partial(_listed_now, upgrade, action, read)
        ):
            raise StaleDiscoveryError
    if upgrade.needed and resets and not (is_fresh or upgrade.progress.drained):
        # The manager must be readable, since it is what later proves the restart.
        await upgrade.with_retries(lambda: upgrade.redfish.get(controller.manager))
    if cycles and is_fresh:
        _refuse_on_alarm(controller.found.leaks)
    elif cycles:
        await upgrade.with_retries(lambda: refuse_if_leaking(upgrade))
    upgrade.context.record_unchecked(readiness.unchecked_on(controller))


async def _listed_now(
    upgrade: DeviceUpgrade, action: Action, read: Sequence[Resource]
) -> list[Action]:
    """Return the action as the device lists it now, or an empty list if it has gone."""
    at_hand = (r for r in read if is_expanded(r) and same_uri(uri_of(r), action.owner))
    owner = next(at_hand, None) or await upgrade.redfish.get(action.owner)
    listed = actions_of(owner | {"@odata.id": action.owner})
    return [await with_reset_types(upgrade.reader, a) for a in listed if a.uri == action.uri]


async def refuse_if_leaking(upgrade: DeviceUpgrade) -> None:
    """Raise if any leak detector reports a leak (the "safe power-on" rule).

    The device is searched for detectors again unless all the known ones are still in place.
    """
    controller, reader = upgrade.controller, upgrade.reader
    known = controller.found.leaks
    leaks = await read_leaks(reader, known.collections)
    # New firmware may add or move detectors, and after a restart they take time to report in.
    is_whole = known.working and not (known.broken_links or known.alarms)
    if not leaks.alarms and not (is_whole and set(known.detectors) <= set(leaks.detectors)):
        chassis = await reader.members_if_offered(controller.found.collections.get("Chassis"))
        leaks = await find_leaks(reader, chassis, controller.tray.leak_detectors)
        if not leaks.alarms and len(leaks.detectors) < len(known.detectors):
            raise _DetectorsMissingError(
                f"it lists {len(leaks.detectors)} of its {len(known.detectors)} leak detectors"
            )
    _refuse_on_alarm(leaks)


def _refuse_on_alarm(leaks: Leaks) -> None:
    if leaks.alarms:
        raise DeviceError(readiness.leak_warning(leaks.alarms))
