"""Defines an Ethernet switch, what is read from it, and how far its upgrade has come."""

import math
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, NonNegativeInt

from rollout.model.bundle import Image, is_one_of
from rollout.model.device import check_address
from rollout.model.platform import Kind
from rollout.model.release import Release
from rollout.model.text import count, some
from rollout.model.values import Duration, FileModel, written

SWITCH_PLATFORMS = ("eos", "cumulus", "command")
OS = "os"  # a switch's only target, and its only component
_NVUE_PORT = 8765


@dataclass(frozen=True, slots=True)
class Switch:
    """Describes an Ethernet switch as it is listed. A leaf has pods, and a spine has a plane."""

    name: str
    fabric: str
    rack: str
    platform: str
    os: str | None
    plane: str | None
    pods: tuple[str, ...]
    serial: str | None = None

    @property
    def pod(self) -> str:
        """Return its pods as an inventory file writes them."""
        return " ".join(self.pods)


class SwitchReading(BaseModel):
    """Holds what a switch says of itself."""

    version: Annotated[str, Field(pattern=r"\S", max_length=256)]
    drained: bool
    gbps: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None  # None: not measured yet
    links_up: Annotated[NonNegativeInt, Field(lt=2**31)]
    sessions_up: Annotated[NonNegativeInt, Field(lt=2**31)]
    # Only some drivers know these.
    names_up: list[str] = []  # of those links and sessions
    serial: str | None = None
    uptime: float | None = None  # seconds

    def runs(self, image: Image) -> bool:
        return is_version_of(image, self.version)

    def missing_since(self, before: "SwitchReading", trays_off: float = 0.0) -> str | None:
        """Describe the links and sessions that were up before and are not now, or return None.

        `trays_off` is the share of a leaf's trays that are not running, whose links can't be up.
        """
        links = math.ceil(before.links_up * trays_off)
        sessions = math.floor(before.sessions_up * trays_off)
        gone = sorted(set(before.names_up) - set(self.names_up))
        if self.links_up < before.links_up - links:
            what = f"{self.links_up:,} of its {count(before.links_up, 'link')} came back"
        elif self.sessions_up < before.sessions_up - sessions:
            what = (
                f"{self.sessions_up:,} of its {count(before.sessions_up, 'BGP session')} came back"
            )
        elif len(gone) > links + sessions:
            what = "other links or sessions are up than before"
        else:
            return None
        return f"{what} ({some(gone)} did not)" if gone else what


class SwitchProgress(BaseModel):
    """Tracks one switch's upgrade, so that any worker can take it over. Times are epoch seconds."""

    before: SwitchReading | None = None  # just before its drain or restart
    is_out_already: bool = False  # it failed earlier, and we found it still drained
    drain_sent: bool = False
    command_ends_by: float | None = None  # a drain or an undrain that may outlive its worker
    armed: bool = False
    restart_error: str | None = None  # what came back in place of an acknowledgement
    activations: int = 0
    activated_at: float | None = None
    acknowledged: bool = False
    seen_down: bool = False
    verified: bool = False


class SwitchTimes(FileModel):
    """Gives the typical time of each step, for the forecast and for deciding when to poll."""

    stage: Duration = written("5m")
    drain: Duration = written("2m")
    restart: Duration = written("8m")
    verify: Duration = written("2m")


class SwitchDeadlines(FileModel):
    """Sets how long a switch may take over each step."""

    stage: Duration = written("1h")
    drain: Duration = written("15m")
    restart: Duration = written("45m")
    verify: Duration = written("15m")


class SwitchGroup(BaseModel):
    """Lists switches that a plan takes together: spines of a plane, or leaves of the same pods."""

    fabric: str
    plane: str | None = None
    pods: list[str] = []
    bundle: str
    wave: int = 0
    switches: list[str]


class BlockedSwitch(BaseModel):
    switch: str
    reason: str


class EthernetPlan(BaseModel):
    """Holds the part of a plan that concerns Ethernet switches."""

    leaves: list[SwitchGroup] = []
    spines: list[SwitchGroup] = []  # their waves follow those of the pods
    canary_waves: int = 0  # the first of those, with one spine each
    blocked: list[BlockedSwitch] = []
    up_to_date: list[str] = []
    pods_only_for_leaves: list[str] = []  # their trays get nothing
    planes: dict[str, int] = {}  # by fabric
    times: SwitchTimes = SwitchTimes()
    lost_gpu_hours: float = 0.0  # the spines' part of the forecast
    assumption: str | None = None  # behind that figure

    @property
    def switches(self) -> list[str]:
        grouped = (name for group in (*self.leaves, *self.spines) for name in group.switches)
        return list(dict.fromkeys([*grouped, *(each.switch for each in self.blocked)]))

    @property
    def spine_waves(self) -> int:
        return len({group.wave for group in self.spines})


@dataclass(frozen=True)
class SwitchObservation:
    """Holds a reading to store, with the certificates that were seen."""

    switch: str
    reading: SwitchReading
    pins: dict[str, str] = field(default_factory=dict)


@dataclass
class SwitchWork:
    """Holds one switch's part in an attempt at upgrading it."""

    switch: Switch
    image: Image
    progress: SwitchProgress
    pins: dict[str, str]
    is_staged: bool
    drain_is_ours: bool
    has_failed: bool  # in an earlier upgrade, so it is out of service until it is verified
    epoch: int


@dataclass(frozen=True)
class PodsOfLeaves:
    """Says how far the pods have come that a restarting leaf serves."""

    obstacle: str | None  # why the leaf can't be restarted with them
    are_drained: bool  # and checked, so that nothing needs the leaf
    have_booted: bool  # but for late trays
    have_late_trays: bool
    trays_off: float  # the share that we have powered off, and that are not back


def switch_url(address: str, platform: str) -> str:
    """Return the base URL of a switch's API, or raise ValueError."""
    url = check_address(address)
    is_bare = "://" not in address and not address.endswith(":443") and not urlsplit(url).port
    return f"{url}:{_NVUE_PORT}" if is_bare and platform == "cumulus" else url


def switch_image(release: Release, platform: str) -> Image | None:
    """Return the image that a release has for switches of this platform."""
    images = (i for i in reversed(release.images) if i.kind is Kind.ETHERNET)
    return next((image for image in images if platform in image.platforms), None)


def is_version_of(image: Image | None, version: str | None) -> bool:
    return image is not None and is_one_of(version, image.expect[OS])
