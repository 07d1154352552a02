"""Translates NetBox's devices into inventory rows, using a site's mapping file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rollout.files.listing import Listing, expanded
from rollout.files.problems import Problems
from rollout.files.table import Columns, Row, column_name, read_rows
from rollout.files.text import read_bytes
from rollout.model.platform import Kind
from rollout.model.text import some
from rollout.model.values import FileModel, Name

_FIELD = re.compile(r"\{([^{}]+)\}")
_HEADINGS = {"type": "device_type", "serial_number": "serial", "position_u": "position"}
_ADDRESS_WITH_MASK = re.compile(r"([0-9a-fA-F.:]+)/[0-9]{1,3}")


class NetBoxMapping(FileModel):
    roles: Annotated[dict[Name, Kind], Field(min_length=1)]
    platforms: Annotated[dict[Name, Name], Field(min_length=1)]  # by glob of the device type
    # Each of these is text with NetBox's fields in braces.
    fabric: Name = "{site}"
    pod: Name = "{rack}"
    rack: Name = "{rack}"
    bmc: Name = "{oob_ip}"
    node: Name | None = None
    os: Name | None = None
    pods: dict[Name, Name] = Field(default_factory=dict)  # renames what `pod` gives
    skip_statuses: list[Name] = Field(default_factory=lambda: ["planned", "inventory"])
    token_env: Name = "NETBOX_TOKEN"
    ca_file: Path | None = None
    allow_plain_http: bool = False

    def templates(self, needs_pods: bool) -> dict[str, str]:
        wanted = ["fabric", "rack", "bmc", "node", "os"]
        wanted += ["pod"] * (needs_pods or "pod" in self.model_fields_set)
        return {name: getattr(self, name) for name in wanted if getattr(self, name)}

    def fields(self, needs_pods: bool) -> list[str]:
        used = (f for text in self.templates(needs_pods).values() for f in _FIELD.findall(text))
        return list(dict.fromkeys(["name", "role", "device_type", *map(column_name, used)]))


def read_export(path: Path, mapping: NetBoxMapping, sheet: str | None, needs_pods: bool) -> Listing:
    fix = "Add those columns to NetBox's table, and export its current view in English."
    columns = Columns(mapping.fields(needs_pods), ["serial", "status"], _HEADINGS, if_lacking=fix)
    problems = Problems(path)
    devices = read_rows(path, read_bytes(path), columns, problems, sheet)
    return translate(devices, mapping, problems, needs_pods)


def translate(
    devices: Iterable[Row], mapping: NetBoxMapping, problems: Problems, needs_pods: bool
) -> Listing:
    """Turn NetBox's devices into inventory rows, skipping unmapped roles and unwanted statuses."""
    kinds = {column_name(role): kind for role, kind in mapping.roles.items()}
    skipped = set(map(column_name, mapping.skip_statuses))
    templates = mapping.templates(needs_pods)
    rows: list[Row] = []
    roles = set()
    for line, fields in devices:
        roles.add(fields["role"])
        kind = kinds.get(column_name(fields["role"])) or kinds.get(fields.get("role_slug", ""))
        if kind is None or column_name(fields.get("status", "")) in skipped:
            continue
        cells = {"name": fields["name"], "kind": kind.value, "serial": fields.get("serial", "")}
        cells["platform"] = _platform(fields["device_type"], mapping)
        try:
            cells |= {name: _filled(name, text, fields) for name, text in templates.items()}
            if kind is Kind.COMPUTE and not cells["platform"]:
                raise ValueError(
                    f"`platforms` has no match for {fields['device_type']!r}. Add one."
                )
        except ValueError as error:
            problems.add(line, f"{fields['name']}: {error}")
            continue
        if "pod" in cells:
            cells["pod"] = mapping.pods.get(cells["pod"], cells["pod"])
        rows.append((line, cells))
    if roles and not rows and not problems.lines:
        problems.add(1, f"no device in use has a role of `roles`. It has {some(sorted(roles), 8)}.")
    _report_duplicate_pods(rows, problems)
    return expanded(rows, problems)


def _report_duplicate_pods(rows: list[Row], problems: Problems) -> None:
    """Report a pod name that two fabrics share.

    NetBox lets two sites each have a rack A01, but a pod's name must be unique in the inventory.
    """
    fabric_of: dict[str, str] = {}
    for line, cells in rows:
        pod, fabric = cells.get("pod"), cells["fabric"]
        if pod and fabric_of.setdefault(pod, fabric) != fabric:
            fix = 'Map it like pod: "{site}-{rack}".'
            problems.add(line, f"{fabric_of[pod]} and {fabric} each have a pod {pod}. {fix}")


def share_platforms(listing: Listing) -> None:
    """Give each switch and power shelf the platform of its pod's compute trays."""
    of_pod: dict[str, str] = defaultdict(str)
    for _, cells in listing.rows:
        if cells["kind"] == Kind.COMPUTE:
            of_pod[cells["pod"]] = cells["platform"]
    for line, cells in listing.rows:
        if cells["kind"] != Kind.COMPUTE:
            cells["platform"] = of_pod[cells["pod"]] or cells["platform"]
        if not cells["platform"]:
            text = f"{cells['name']}: its pod {cells['pod']} has no compute tray. Check `pod`."
            listing.problems.add(line, text)
    listing.rows = [(line, cells) for line, cells in listing.rows if cells["platform"]]


def _platform(device_type: str, mapping: NetBoxMapping) -> str:
    name = device_type.casefold()
    fitting = (
        platform
        for glob, platform in mapping.platforms.items()
        if name == glob.casefold() or fnmatchcase(name, glob.casefold())
    )
    return next(fitting, "")


def _filled(column: str, template: str, fields: Mapping[str, str]) -> str:
    names = [column_name(name) for name in _FIELD.findall(template)]
    if empty := [name for name in names if not fields.get(name)]:
        if column in ("node", "os"):
            return ""
        raise ValueError(f"it has no {empty[0]}, from which `{column}` is made. Fill it in NetBox.")

    def value(found: re.Match[str]) -> str:
        text = fields[column_name(found[1])]
        if column not in ("bmc", "os") or not (masked := _ADDRESS_WITH_MASK.fullmatch(text)):
            return text
        return f"[{masked[1]}]" if ":" in masked[1] else masked[1]

    return _FIELD.sub(value, template)
