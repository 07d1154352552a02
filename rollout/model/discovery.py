"""Records what a controller offers, as found by following links from its service root.

It holds no serial numbers, so devices with the same hardware and firmware share one stored copy.
"""

from pydantic import BaseModel, ConfigDict


def same_uri(one: str | None, other: str | None) -> bool:
    """Compare two URIs, ignoring the trailing slash that devices are not consistent about."""
    return bool(one and other) and (one or "").rstrip("/") == (other or "").rstrip("/")


def last_segment(uri: str) -> str:
    return uri.rstrip("/").rpartition("/")[2]


class _Facts(BaseModel):
    model_config = ConfigDict(frozen=True)


class Action(_Facts):
    """Describes a Redfish action that resets or powers something."""

    name: str  # such as ComputerSystem.Reset
    owner: str  # the resource that lists it
    uri: str
    info: str | None = None  # where its allowed values are, if they are not beside it
    reset_types: tuple[str, ...] | None = None  # None: the device doesn't say

    def allows(self, reset_type: str) -> bool:
        return self.reset_types is None or reset_type in self.reset_types


class UpdateService(_Facts):
    uri: str
    inventory: str | None = None
    enabled: bool = True
    multipart: str | None = None
    simple_update: str | None = None
    raw_push: str | None = None
    largest_image: int | None = None
    apply_times: tuple[str, ...] | None = None  # of a multipart upload
    stages: bool = False


class Leaks(_Facts):
    collections: tuple[str, ...] = ()  # every one that a chassis links to
    broken_links: tuple[str, ...] = ()  # towards detectors, which may so have been missed
    detectors: tuple[str, ...] = ()
    working: bool = False  # at least one detector is there and enabled
    alarms: tuple[str, ...] = ()
    unhealthy: tuple[str, ...] = ()  # ids of detectors that read OK, and say they are faulty


class Discovery(_Facts):
    said: dict[
        str, tuple[str, ...]
    ]  # what it reports of itself, by the keys of a dialect's `match`
    expand: bool = False
    collections: dict[str, str] = {}  # Systems, Managers, Chassis and Tasks
    systems: tuple[str, ...] = ()
    managers: tuple[str, ...] = ()
    chassis: tuple[str, ...] = ()
    named: dict[str, bool] = {}  # whether each other URI that the profile names exists

    hosts: tuple[str, ...] = ()  # the system to power; several, if nothing tells them apart
    manager: str | None = None
    identity: str | None = None
    host_chassis: tuple[str, ...] = ()
    bios: str | None = None
    actions: tuple[Action, ...] = ()
    was_on: bool = True
    # What its running host showed in BootProgress, and in its dialect's own field.
    boot_shown: dict[str, str | None] = {}

    gpu_manager: str | None = None  # the HMC
    gpu_manager_image: str | None = None  # its entry in the firmware inventory
    gpu_baseboard: str | None = None
    processors: str | None = None  # the collection with the GPUs
    lists_processors: bool = False
    lists_nvlinks: bool | None = None  # None: no GPU was there to look at

    guards: tuple[str, ...] = ()  # chassis that report write protection or a background copy
    leaks: Leaks = Leaks()
    update: UpdateService | None = None
    stageable: tuple[str, ...] = ()  # components
    aliases: dict[str, str] = {}  # stable names that are not listed, with the ids they stand for
    aliases_are_whole: bool = False  # no stable name has a version of its own

    # These three are by component, and two of them then by the version that they were shown for.
    stamps: dict[str, dict[str, int]] = {}  # the comparison stamp of the running firmware
    floors: dict[str, int] = {}  # the lowest security version that it accepts
    security_versions: dict[str, dict[str, int]] = {}

    def has(self, uri: str) -> bool | None:
        """Return whether the device has this resource, or None if that is not known."""
        members = (*self.systems, *self.managers, *self.chassis)
        if any(same_uri(uri, member) for member in members):
            return True
        parent = uri.rstrip("/").rpartition("/")[0]
        is_listed = any(same_uri(parent, each) for each in self.collections.values())
        return False if is_listed else self.named.get(uri)

    def first_said(self, *keys: str) -> str | None:
        """Return the first value that the controller reported under any of these keys."""
        return next((value for key in keys for value in self.said.get(key, ())), None)
