"""Finding a device's leak detectors, and reading them."""

from collections.abc import Iterable, Sequence
from http import HTTPStatus

from rollout.devices.api import Resource, quote, text_at
from rollout.devices.errors import RefusedError
from rollout.devices.reading import Reader, id_of, link_at, uri_of
from rollout.model.discovery import Leaks


async def find_leaks(reader: Reader, chassis: Iterable[Resource], also: str | None) -> Leaks:
    """Search every chassis. Makers differ on which has the detectors, and most list none."""
    collections = [also]
    for each in chassis:
        thermal = await reader.follow(each, "ThermalSubsystem")
        detection = await reader.follow(thermal, "LeakDetection")
        collections += [link_at(each, "LeakDetectors"), link_at(detection, "LeakDetectors")]
    return await read_leaks(reader, list(dict.fromkeys(filter(None, collections))))


async def read_leaks(reader: Reader, collections: Sequence[str]) -> Leaks:
    """A collection that doesn't exist is left out. A detector that can't be read is an alarm."""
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
        in_use=tuple(uri for uri, listed in members.items() if listed),
        detectors=tuple(detectors),
        working=any(map(_is_working, detectors.values())),
        alarms=tuple(filter(None, map(_alarm, detectors.values()))),
    )


def _is_disabled(detector: Resource) -> bool:
    return detector.get("Enabled") is False or text_at(detector, "Status", "State") == "Disabled"


def _is_working(detector: Resource) -> bool:
    state = text_at(detector, "DetectorState")
    return state not in ("Absent", None) and not _is_disabled(detector)


def _alarm(detector: Resource) -> str | None:
    state = text_at(detector, "DetectorState")
    if state in ("OK", "Absent"):
        return None
    reading = f"is {state}" if state else "gives no reading"
    caveat = " (that detector is disabled, so check the tray)" if _is_disabled(detector) else ""
    return quote(f"{id_of(detector)} {reading}") + caveat
