"""Find a device's coolant leak detectors, and read them."""

from collections.abc import Iterable, Sequence
from http import HTTPStatus

from rollout.devices.drivers.redfish import Reader, id_of, link_at, uri_of
from rollout.devices.errors import RefusedError
from rollout.devices.transport.http import Resource, objects_at, quote, text_at
from rollout.model.discovery import Leaks

_DRY = ("OK", "Absent")


async def find_leaks(reader: Reader, chassis: Iterable[Resource], also: str | None) -> Leaks:
    """Search every chassis for detectors, and read them. `also` is one more collection to read.

    Vendors differ on which chassis has the detectors, and most list none.
    """
    collections, broken, summaries = [also], [], []

    async def follow(resource: Resource | None, key: str) -> Resource | None:
        body = await reader.follow(resource, key)
        if body is None and (link := link_at(resource, key)):
            broken.append(link)
        return body

    for each in chassis:
        detection = await follow(await follow(each, "ThermalSubsystem"), "LeakDetection")
        collections += [link_at(each, "LeakDetectors"), link_at(detection, "LeakDetectors")]
        summaries += _summary_alarms(detection) if detection else []
    linked = list(dict.fromkeys(filter(None, collections)))
    leaks = await read_leaks(reader, linked)
    broken += [uri for uri in linked if uri not in leaks.collections]
    alarms = leaks.alarms or tuple(summaries)
    return leaks.model_copy(update={"broken_links": tuple(broken), "alarms": alarms})


async def read_leaks(reader: Reader, collections: Sequence[str]) -> Leaks:
    """Read the detectors in these collections.

    A collection that doesn't exist is left out. A detector that can't be read counts as an alarm
    (the "unknown blocks" rule).
    """
    members: dict[str, list[Resource]] = {}
    for uri in collections:
        try:
            members[uri] = [await reader.body_of(link) or link for link in await reader.links(uri)]
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
    detectors = {uri_of(each): each for listed in members.values() for each in listed}
    return Leaks(
        collections=tuple(members),
        detectors=tuple(detectors),
        working=any(map(_is_working, detectors.values())),
        alarms=tuple(filter(None, map(_alarm, detectors.values()))),
        unhealthy=tuple(
            id_of(each) for each in detectors.values() if _is_critical(each) and not _alarm(each)
        ),
    )


def _summary_alarms(detection: Resource) -> list[str]:
    """List the alarms in a LeakDetection resource's own health and in its detector groups."""
    alarms = [f"{uri_of(detection)} is Critical"] if _is_critical(detection) else []
    for group in objects_at(detection, "LeakDetectorGroups"):
        for excerpt in objects_at(group, "Detectors"):
            if (state := text_at(excerpt, "DetectorState")) not in (*_DRY, None):
                name = text_at(excerpt, "DeviceName") or text_at(excerpt, "DataSourceUri")
                alarms.append(f"{name or uri_of(detection)} is {state}")
    return [quote(alarm) for alarm in alarms]


def _is_critical(resource: Resource) -> bool:
    return text_at(resource, "Status", "Health") == "Critical"


def _is_disabled(detector: Resource) -> bool:
    return detector.get("Enabled") is False or text_at(detector, "Status", "State") == "Disabled"


def _is_working(detector: Resource) -> bool:
    state = text_at(detector, "DetectorState")
    return state not in ("Absent", None) and not _is_disabled(detector)


def _alarm(detector: Resource) -> str | None:
    state = text_at(detector, "DetectorState")
    if state in _DRY:
        return None
    reading = f"is {state}" if state else "gives no reading"
    caveat = " (that detector is disabled, so check the tray)" if _is_disabled(detector) else ""
    return quote(f"{id_of(detector)} {reading}") + caveat
