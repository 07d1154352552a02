"""Shows devices and bundles in the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from rollout.files.fwpkg import Package
from rollout.model.text import count, printable, some
from rollout.report.text import facts, grouped, listing, plain, table

Record = Mapping[str, Any]


def pods_view(devices: Sequence[Record]) -> RenderableType:
    pods: dict[str, list[Record]] = {}
    for device in devices:
        pods.setdefault(device["pod"], []).append(device)
    rows = []
    for name, members in pods.items():
        kinds = Counter(device["kind"] for device in members)
        unscanned = sum(not device["firmware"] for device in members)
        versions = {(d["kind"], *d["firmware"].items()) for d in members if d["firmware"]}
        notes = [
            f"{unscanned} not scanned" if unscanned else "",
            "mixed firmware" if len(versions) > len({v[0] for v in versions}) else "",
            *(f"{d['name']} excluded" for d in members if d["excluded"] is not None),
        ]
        first = members[0]
        place = (name, first["fabric"], first["platform"])
        trays = ", ".join(f"{n} {kind}" for kind, n in kinds.items())
        rows.append((*place, trays, first["baseline"] or "-", ", ".join(filter(None, notes))))
    return listing(("Pod", "Fabric", "Platform", "Devices", "Baseline", ""), rows)


def switches_view(switches: Sequence[Record]) -> RenderableType:
    """Show Ethernet switches, with a row for those that are alike."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for each in switches:
        role = f"plane {each['plane']}" if each["plane"] else "leaves"
        runs = each["firmware"].get("os") or "not scanned"
        note = "" if each["excluded"] is None else "excluded"
        key = (each["fabric"], role, each["platform"], runs, each["baseline"] or "-", note)
        groups.setdefault(key, []).append(each["name"])
    rows = ((some(names, 2), *key) for key, names in sorted(groups.items()))
    return listing(("Switches", "Fabric", "Role", "Platform", "Version", "Baseline", ""), rows)


def devices_view(devices: Sequence[Record]) -> RenderableType:
    rows = (
        (
            device["name"],
            device["kind"],
            device["rack"],
            device["serial"] or "-",
            device["bmc"] or device["os"],
            f"excluded: {device['excluded']}"
            if device["excluded"] is not None
            else count(len(device["firmware"]), "component"),
        )
        for device in devices
    )
    return listing(("Device", "Kind", "Rack", "Serial", "BMC", "Firmware"), rows)


def history_view(changes: Sequence[Record]) -> RenderableType:
    rows = (
        (
            change["seen_at"][:19],
            change["serial"],
            change["component"],
            change["version"] or "-",
            _cause(change),
        )
        for change in changes
    )
    return table(("Seen (UTC)", "Serial", "Component", "Version", "By"), rows)


def _cause(change: Record) -> str:
    if change["rollout"]:
        return f"{change['changed_by']}, in {change['rollout']}"
    return f"taken out by {change['changed_by']}" if change["changed_by"] else "observed"


def as_of_view(devices: Sequence[Record], moment: datetime, serial: str | None) -> RenderableType:
    when = f"As of {moment:%Y-%m-%d %H:%M:%S} UTC"
    if not devices:
        return f"{when}, {f'{serial} was in no slot' if serial else 'the inventory was empty'}."
    if serial:
        versions = (
            (d["name"], part, d["firmware"][part], origin["since"][:19], _cause(origin))
            for d in devices
            for part, origin in d["changes"].items()
        )
        headings = ("Device", "Component", "Version", "Since (UTC)", "By")
        return Group(plain(f"{when}, {serial} ran:"), table(headings, versions))
    rows = []
    for device in devices:
        last = max(device["changes"].values(), key=lambda origin: origin["since"], default=None)
        change = (last["since"][:19], _cause(last)) if last else ("-", "not scanned")
        rows.append((device["name"], device["pod"], device["serial"] or "-", *change))
    headings = ("Device", "Pod", "Serial", "Last change (UTC)", "By")
    title, body = f"{when}; --serial gives the versions:", listing(headings, rows)
    return f"{title}\n{body}" if isinstance(body, str) else Group(plain(title), body)


def change_line(change: Record) -> str:
    old, new = change["before"], change["after"]
    if old and new:
        pairs = ((key, old.get(key), new.get(key)) for key in {**new, **old})
        moved = (f"{key} {was or '-'} -> {now or '-'}" for key, was, now in pairs if was != now)
        return printable(f"~ {change['name']}: {', '.join(moved)}")
    values = (f"{key} {value}" for key, value in (new or old).items() if value and key != "name")
    return printable(f"{'+' if new else '-'} {change['name']}: {', '.join(values)}")


def holds_left_line(holds: Mapping[str, str]) -> list[str]:
    text = f"The scheduler still has our hold on {some(sorted(holds))}. Remove those nodes from it."
    return [text] if holds else []


def skipped_lines(skipped: Mapping[str, str]) -> list[str]:
    return [
        f"Rollout {rollout} now skips {printable(some(pods))}."
        for rollout, pods in grouped(skipped.items()).items()
    ]


def bundles_view(bundles: Sequence[Record]) -> RenderableType:
    rows = (
        (b["name"], b["status"], len(b["images"]), b["added_at"][:19], b["added_by"])
        for b in bundles
    )
    return table(("Bundle", "Status", "Images", "Added (UTC)", "By"), rows)


def bundle_view(bundle: Record) -> RenderableType:
    parts: list[RenderableType] = [bundles_view([bundle])]
    parts += ["", plain(bundle["status_reason"])] if bundle["status_reason"] else []
    for image in bundle["images"]:
        what = "Ethernet switches" if image["kind"] == "ethernet" else f"{image['kind']} trays"
        where = f"{image['target']} on {what} of {', '.join(image['platforms'])}"
        expected = [
            (f"  {name}", " or ".join(spellings)) for name, spellings in image["expect"].items()
        ]
        rows = [
            ("Image", image["file"]),
            ("SHA-256", image["sha256"]),
            ("Target", where),
            *expected,
        ]
        parts += ["", facts(rows)]
    return Group(*parts)


def packages_view(packages: Mapping[Path, Package]) -> RenderableType:
    parts: list[RenderableType] = []
    for path, package in packages.items():
        signed = "signed" if package.signed else "not signed"
        rows = [("File", path), ("Version", package.version)]
        rows += [("Format", f"PLDM {package.revision}, {signed}; its checksums are right")]
        rows += [("For", ", ".join(map(" ".join, r.descriptors))) for r in package.records]
        names = package.part_names()
        components = (
            (f"0x{c.identifier:04X}", names.get(index, ""), c.version, f"{c.size:,}")
            for index, c in enumerate(package.components)
        )
        parts += ["", facts(rows), "", table(("Component", "Part", "Version", "Bytes"), components)]
    return Group(*parts[1:])
