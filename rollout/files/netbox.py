"""Translates NetBox's devices into inventory rows, using a site's mapping file."""

import json
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rollout.files.listing import OTHER_HEADINGS, REPEATING, Listing, expanded, is_switch
from rollout.files.problems import Problems
from rollout.files.table import Columns, Row, column_name, read_rows
from rollout.files.text import read_bytes
from rollout.model.platform import Kind
from rollout.model.text import some
from rollout.model.values import FileModel, Name

_FIELD = re.compile(r"\{([^{}]+)\}")
# What the export calls the API's fields.
HEADINGS = {
    "device_type": ["type"],
    "role": ["device_role"],
    "serial": OTHER_HEADINGS["serial"],
    "position": ["position_u"],
    "primary_ip": ["ip_address"],
    "primary_ip4": ["ipv4_address", "primary_ipv4"],
    "primary_ip6": ["ipv6_address", "primary_ipv6"],
    "oob_ip": ["out_of_band_ip"],
}
# NetBox's own fields that hold one name, which may have a comma in it.
_BUILT_IN = frozenset(
    {"name", "role", "device_type", "manufacturer", "platform", "serial", "asset_tag", "status"}
    | {"site", "site_group", "region", "location", "rack", "tenant", "tenant_group", "cluster"}
    | {"virtual_chassis", "parent_device", "description", "comments"}
)
_FACILITY_ID = re.compile(r" \((?:[^()]|\([^()]*\))+\)$")  # the export shows a rack as `A01 (F7)`
_EXPORTED_LIST = re.compile(r""",|^\[['"{]|^\{""")
_ADDRESS_WITH_MASK = re.compile(r"([0-9a-fA-F.:]+)/[0-9]{1,3}")


class Several(str):
    """Marks a field that holds a list or a JSON object, which can't be part of a name."""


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
    # For Ethernet switches. One that has a plane is a spine, and any other is a leaf.
    plane: Name | None = None
    leaf_pods: Name | None = None  # by default, as `pod`
    switch_os: Name | None = None  # by default, as `os`, or else the primary address
    pods: dict[Name, Name] = Field(default_factory=dict)  # renames what `pod` gives
    skip_statuses: list[Name] = Field(default_factory=lambda: ["planned", "inventory"])
    token_env: Name = "NETBOX_TOKEN"
    ca_file: Path | None = None
    allow_plain_http: bool = False

    def templates(self, needs_pods: bool) -> dict[str, str]:
        wanted = ["fabric", "rack", "bmc", "node", "os"]
        wanted += ["pod"] * (needs_pods or "pod" in self.model_fields_set)
        return {name: getattr(self, name) for name in wanted if getattr(self, name)}

    @property
    def switch_templates(self) -> dict[str, str]:
        address = self.switch_os or self.os or "{primary_ip}"
        place = {"fabric": self.fabric, "rack": self.rack, "pod": self.leaf_pods or self.pod}
        return place | {"os": address, "plane": self.plane or ""}

    def fields(self, needs_pods: bool) -> list[str]:
        kinds, texts = set(self.roles.values()), list[str]()
        if kinds != {Kind.ETHERNET}:
            texts += self.templates(needs_pods).values()
        if Kind.ETHERNET in kinds:
            texts += self.switch_templates.values()
        used = (name for text in texts for name in _FIELD.findall(text))
        return list(dict.fromkeys(["name", "role", "device_type", *map(column_name, used)]))


def read_export(path: Path, mapping: NetBoxMapping, sheet: str | None, needs_pods: bool) -> Listing:
    """Read an export of NetBox's device table, with the result that its API would give."""
    fix = "Add those columns to NetBox's table, and export its current view in English."
    wanted = mapping.fields(needs_pods)
    # The export heads a custom field with its label, which is usually its name.
    custom = {f: [f[3:]] for f in wanted if f.startswith("cf_") and f[3:] not in _BUILT_IN}
    optional = ["serial", "status", "role_slug"]
    columns = Columns(wanted, optional, HEADINGS | custom, if_lacking=fix)
    problems = Problems(path)
    devices = map(_as_by_api, read_rows(path, read_bytes(path), columns, problems, sheet))
    # A mapping may name a rack as the export shows it.
    pods = {_FACILITY_ID.sub("", old): new for old, new in mapping.pods.items()} | mapping.pods
    return translate(devices, mapping.model_copy(update={"pods": pods}), problems, needs_pods)


def _as_by_api(device: Row) -> Row:
    fields = device[1]
    for name, text in fields.items():
        if name == "rack":
            fields[name] = _FACILITY_ID.sub("", text)
        elif (name, text) in (("name", "Unnamed device"), (name, "[]")):
            fields[name] = ""
        elif name not in _BUILT_IN and _EXPORTED_LIST.search(text):
            fields[name] = Several(text)
    return device


def translate(
    devices: Iterable[Row], mapping: NetBoxMapping, problems: Problems, needs_pods: bool
) -> Listing:
    """Turn NetBox's devices into inventory rows, skipping unmapped roles and unwanted statuses."""
    listing = expanded(_rows(devices, mapping, problems, needs_pods), problems)
    _report_duplicate_pods(listing.rows, problems)
    return listing


def _rows(
    devices: Iterable[Row], mapping: NetBoxMapping, problems: Problems, needs_pods: bool
) -> Iterator[Row]:
    skipped = set(map(column_name, mapping.skip_statuses))
    templates = mapping.templates(needs_pods)
    roles: dict[tuple[str, str], str | None] = {}  # the key in `roles`, by name and slug
    is_any_used = False
    for line, fields in devices:
        if (role := (fields["role"], fields.get("role_slug", ""))) not in roles:
            roles[role] = _role_key(*role, mapping)
        if not (key := roles[role]) or column_name(fields.get("status", "")) in skipped:
            continue
        kind, is_any_used = mapping.roles[key], True
        cells = {"name": fields["name"], "kind": kind.value, "serial": fields.get("serial", "")}
        cells["platform"] = _platform(fields["device_type"], mapping)
        try:
            if kind is Kind.ETHERNET:
                cells |= _switch_cells(mapping, fields)
            else:
                cells |= {name: _filled(name, text, fields) for name, text in templates.items()}
            if kind in (Kind.COMPUTE, Kind.ETHERNET) and not cells["platform"]:
                raise ValueError(
                    f"`platforms` has no match for {fields['device_type']!r}. Add one."
                )
        except ValueError as error:
            problems.add(line, f"{fields['name']}: {error}")
            continue
        if "pod" in cells:
            cells["pod"] = mapping.pods.get(cells["pod"], cells["pod"])
        yield line, {n: sys.intern(v) if n in REPEATING else v for n, v in cells.items()}
    others = some(sorted({name for (name, _), key in roles.items() if not key}), 8)
    unused = [key for key in mapping.roles if key not in roles.values()]
    hint = "" if any(slug for _, slug in roles) else " An export has roles' names, not their slugs."
    if roles and not is_any_used and not problems.lines:
        found = some(sorted({name for name, _ in roles}), 8)
        problems.add(1, f"no device in use has a role of `roles`. It has {found}.{hint}")
    elif unused and others:
        problems.warnings.append(
            f"{problems.source}: no device has the role {some(unused, 8)}. "
            f"Devices with these roles were skipped: {others}.{hint}"
        )


def _switch_cells(mapping: NetBoxMapping, fields: Mapping[str, str]) -> dict[str, str]:
    """Return where a switch is. A leaf's pods may come from a field that holds a list."""
    templates = mapping.switch_templates
    pod = templates.pop("pod")
    cells = {name: _filled(name, text, fields) for name, text in templates.items()}
    if cells["plane"]:
        return cells | {"pod": ""}
    used = map(column_name, _FIELD.findall(pod))
    several = next((name for name in used if isinstance(fields.get(name), Several)), None)
    choices = [{several: each} for each in _members(fields[several])] if several else [{}]
    pods = (_filled("pod", pod, {**fields, **choice}) for choice in choices)
    return cells | {"pod": " ".join(mapping.pods.get(name, name) for name in pods)}


def _members(several: str) -> list[str]:
    """Return the names in a list, which the API gives as JSON, and an export with commas."""
    if not several.startswith("["):
        return [_FACILITY_ID.sub("", name.strip()) for name in several.split(",")]
    try:
        found = json.loads(several)
    except ValueError:
        raise ValueError(
            f"its pods, {several[:60]}, can't be read. List them with spaces."
        ) from None
    return [str(each.get("name") if isinstance(each, dict) else each) for each in found]


def _role_key(name: str, slug: str, mapping: NetBoxMapping) -> str | None:
    """Return the key of `roles` that names a role, or is the slug that its name would get."""
    for spelling in (column_name, _letters):
        for text in filter(spelling, (name, slug)):
            for key in mapping.roles:
                if spelling(key) == spelling(text):
                    return key
    return None


def _letters(text: str) -> str:
    """Return a name's letters and digits, without accents. A name and its slug have the same."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


def _report_duplicate_pods(rows: list[Row], problems: Problems) -> None:
    """Report a pod name that two fabrics share.

    NetBox lets two sites each have a rack A01, but a pod's name must be unique in the inventory.
    """
    fabric_of: dict[str, str] = {}
    for line, cells in rows:
        pod, fabric = cells.get("pod"), cells["fabric"]
        if pod and not is_switch(cells) and fabric_of.setdefault(pod, fabric) != fabric:
            fix = 'Map it like pod: "{site}-{rack}".'
            problems.add(line, f"{fabric_of[pod]} and {fabric} each have a pod {pod}. {fix}")


def share_platforms(listing: Listing) -> None:
    """Give each switch and power shelf the platform of its pod's compute trays."""
    of_pod: dict[str, str] = defaultdict(str)
    for _, cells in listing.rows:
        if cells["kind"] == Kind.COMPUTE:
            of_pod[cells["pod"]] = cells["platform"]
    for line, cells in listing.rows:
        if cells["kind"] in (Kind.SWITCH, Kind.POWER):
            cells["platform"] = of_pod[cells["pod"]] or cells["platform"]
        if not cells["platform"]:
            text = f"{cells['name']}: its pod {cells['pod']} has no compute tray. Check `pod`."
            listing.problems.add(line, text)
    listing.rows = [row for row in listing.rows if row[1]["platform"]]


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
    for name in names:
        if isinstance(fields.get(name), Several):
            raise ValueError(
                f"its {name} holds a list or an object, {fields[name][:60]}, and `{column}` needs "
                "one value. Map it from a field that holds one."
            )
    if empty := [name for name in names if not fields.get(name)]:
        if column in ("node", "os", "plane"):
            return ""
        raise ValueError(f"it has no {empty[0]}, from which `{column}` is made. Fill it in NetBox.")

    def value(found: re.Match[str]) -> str:
        text = fields[column_name(found[1])]
        if column not in ("bmc", "os") or not (masked := _ADDRESS_WITH_MASK.fullmatch(text)):
            return text
        return f"[{masked[1]}]" if ":" in masked[1] else masked[1]

    return _FIELD.sub(value, template)
