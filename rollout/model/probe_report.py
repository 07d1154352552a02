"""Defines what `inventory probe` reports about one controller."""

from pydantic import BaseModel

from rollout.model.dialect import Via
from rollout.model.platform import Kind


class UploadFound(BaseModel):
    via: Via
    uri: str
    stages: bool


class TargetFound(BaseModel):
    """Says how an image for one of the profile's targets would be sent, or why it couldn't be."""

    via: Via | None = None
    targets: list[str] = []
    apply_time: str | None = None
    problem: str | None = None


class CycleFound(BaseModel):
    uri: str
    reset_type: str


class ProbeReport(BaseModel):
    vendor: str | None
    product: str | None
    serial: str | None = None
    kind: Kind
    platform: str
    dialect: str
    system: str | None = None
    manager: str | None
    upload: UploadFound | None = None
    targets: dict[str, TargetFound] = {}
    cycle: CycleFound | None = None
    booted: str | None = None  # the sign of a finished boot
    leak_detectors: list[str]
    firmware: dict[str, str | None] = {}
    problems: list[str] = []
    unchecked: list[str]
