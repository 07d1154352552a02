"""Defines the YAML settings for talking to a controller.

Nearly everything is discovered from the device. A *dialect* adds what one vendor's controllers
don't report about themselves, and a platform's profile may override both.
"""

import json
import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    WithJsonSchema,
    field_validator,
)

from rollout.model.errors import suggest
from rollout.model.values import FileModel, Name, OneOrMore, listed, written

# What `uris` may name in place of a URI. docs/dialects.md explains each.
PLACEHOLDERS = (
    "{manager}",
    "{system}",
    "{bios}",
    "{gpu_baseboard}",
    "{gpu_baseboard_if_any}",
    "{expected}",
    "{first_expected}",
)
INVENTORY = "{inventory}/"
ANY_TARGET = "*"


class Via(StrEnum):
    """Names a way to upload an image."""

    MULTIPART = "multipart"
    SIMPLE_UPDATE = "simple_update"
    RAW_PUSH = "raw_push"
    NVOS_FIRMWARE = "nvos_firmware"
    NVOS_IMAGE = "nvos_image"
    FLINT = "flint"

    @property
    def is_redfish(self) -> bool:
        return self in (Via.MULTIPART, Via.SIMPLE_UPDATE, Via.RAW_PUSH)


def _check_uri(uri: str) -> str:
    if not uri.startswith("/") or uri.startswith("//"):
        raise ValueError(f"{uri!r} is not a path on the device. Begin it with /redfish/v1/.")
    return uri


def _check_recipient(text: str) -> str:
    if text.startswith("{") and text not in PLACEHOLDERS and not text.startswith(INVENTORY):
        raise ValueError(f"{text} is not a placeholder. {suggest(text, PLACEHOLDERS)}")
    return text


def _as_json(value: Any) -> Any:
    """Read YAML's `true` and `false` as booleans. Other types need the object as JSON text."""

    def typed(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: typed(inner) for key, inner in each.items()}
        if isinstance(each, list):
            return list(map(typed, each))
        is_boolean = isinstance(each, str) and each.lower() in ("true", "false")
        return each.lower() == "true" if is_boolean else each

    try:
        return json.loads(value) if isinstance(value, str) else typed(value)
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}. Write `key: value` lines.") from None


Uri = Annotated[str, AfterValidator(_check_uri)]
Recipient = Annotated[str, Field(min_length=1), AfterValidator(_check_recipient)]
Parameters = Annotated[
    dict[str, Any], BeforeValidator(_as_json), WithJsonSchema({"type": ["object", "string"]})
]


class Upload(FileModel):
    """Says how an image is sent to a controller.

    A profile's settings override the dialect's, and the defaults apply where neither has one.
    """

    # The first that the device offers is used.
    via: Annotated[list[Via], BeforeValidator(listed), Field(min_length=1)] | None = None
    uris: Annotated[list[Recipient], BeforeValidator(listed)] | None = None  # Redfish's Targets
    push_uri: Uri | None = None  # for a raw push, where the service names none
    apply_time: Literal["Immediate", "OnReset"] | None = None
    parameters: Parameters | None = None  # added to the upload's

    def over(self, *below: "Upload | None") -> "Upload":
        """Return these settings, with the gaps filled from each of `below` in turn."""
        layers = [self, *filter(None, below)]
        values = {
            name: next((v for layer in layers if (v := getattr(layer, name)) is not None), None)
            for name in Upload.model_fields
        }
        return Upload.model_construct(**values)


class Cycle(FileModel):
    """Names the action that activates armed firmware. A compute tray is powered off first."""

    uri: Uri | None = None
    action: Name | None = None  # its name, such as Chassis.Reset
    reset_type: Name | None = None
    parameters: Parameters | None = None
    optional: bool = False  # where the device lacks it, use the best that it has
    unlisted: bool = False  # the device takes it, though it doesn't list it


class Section(FileModel):
    """Holds a dialect's settings for one kind of device."""

    identity: Name | None = None  # a glob of the id of the chassis with its serial number
    cycle: Cycle | None = None
    not_cycles: list[Name] = written([])  # actions that don't activate firmware here
    boot_field: Name | None = None  # of the system, with dots between levels
    booted: list[Name] = written([])  # its values once the host is up
    targets: dict[Name, Upload] = written({})


class Match(FileModel):
    """Selects controllers by what they report about themselves.

    Each value is a glob, case is ignored, and all that are given must match.
    """

    vendor: Name | None = None
    product: Name | None = None
    oem: Name | None = None
    manufacturer: Name | None = None
    model: Name | None = None
    manager_model: Name | None = None
    manager_id: Name | None = None
    system_id: Name | None = None

    def fit(self, said: Mapping[str, Iterable[str]]) -> tuple[int, bool] | None:
        """Score how closely this matches a controller, or return None if it doesn't.

        More keys score higher, and naming the vendor breaks a tie.
        """
        globs = {key: glob.casefold() for key, glob in self if glob}
        for key, glob in globs.items():
            if not any(fnmatchcase(value.casefold(), glob) for value in said.get(key, ())):
                return None
        return len(globs), "vendor" in globs


class Dialect(FileModel):
    name: Name
    is_own: bool = False  # it is the site's, and so outranks every shipped one
    match: Annotated[list[Match], BeforeValidator(listed)] = written([])  # any one of them
    unverified: str | None = None  # for `probe` and `plan` to say
    probe_as: Name | None = None  # the platform, for an address that is not in the inventory

    stable_ids: bool = False  # ids outlast upgrades, so other names needn't be listed
    id_suffix: str | None = None  # a regular expression: the rest of the id is the part's name
    inactive_ids: list[Name] = written([])  # globs for copies that are not running
    ignore_write_protected: bool = False

    force_update: bool = True  # it knows that parameter
    send_empty_targets: bool = True
    most_targets: PositiveInt | None = None  # in one upload
    busy_when: dict[Name, OneOrMore] = written({})  # fields of the update service

    compute: Section = written({})
    switch: Section = written({})
    power: Section = written({})

    @field_validator("id_suffix")
    @classmethod
    def _is_a_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}.") from None
        return pattern


# For a profile that was stored before there were dialects, and names every URI itself.
_NO_DIALECT = Dialect(name="none", stable_ids=True)


def choose(dialects: Iterable[Dialect], said: Mapping[str, Iterable[str]]) -> Dialect:
    """Return the dialect that matches most closely. A site's own outrank the shipped ones."""
    fits = [
        ((dialect.is_own, fit), dialect)
        for dialect in dialects
        for match in dialect.match
        if (fit := match.fit(said))
    ]
    return max(fits, key=lambda each: each[0])[1] if fits else _NO_DIALECT
