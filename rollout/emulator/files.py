"""Write the files that an operator would have for a real site: inventory, bundles and settings."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from rollout.emulator.ethernet import SYSTEMS
from rollout.emulator.firmware import FIX, FIXED_FAMILY, NEW, OLD, RELEASE_NAMES, Family
from rollout.emulator.packages import Entry, Package, build, build_image
from rollout.emulator.sessions import USERNAME
from rollout.emulator.site import EmulatedSite
from rollout.files.home import Home
from rollout.model.errors import InputError
from rollout.model.platform import Kind, Platform

_MARK = "# Written by `rollout emulate`, which replaces it each time.\n"
POLICY = {
    "waves": [1, "50%", "100%"],
    "stage_while_running": True,
    "limits": {"pods_out": "50%", "pods_staging": "100%"},
    "canary": {"soak": "0s"},
}


@dataclass(frozen=True)
class SiteFiles:
    """This says where an emulated site's files are."""

    inventory: Path
    policy: Path
    bundle: Path
    earlier_bundle: Path
    fix: Path
    bundle_name: str = RELEASE_NAMES[NEW]

    @classmethod
    def of(cls, home: Home) -> "SiteFiles":
        folder = home.path / "emulated"
        new, old, fix = (
            folder / RELEASE_NAMES[release] / "bundle.yaml" for release in (NEW, OLD, FIX)
        )
        return cls(folder / "inventory.csv", folder / "policy.yaml", new, old, fix)


def refuse_real_home(home: Home) -> None:
    """Raise if the home is a real site's, which must never get emulated devices or a `speed`."""
    in_use = home.site_file.exists() or (home.path / "inventory.db").exists()
    if in_use and not (home.site_file.exists() and _is_ours(home.site_file)):
        raise InputError(
            f"{home.path} is the home of another site. Give the emulator its own with --home."
        )


def _is_ours(site_file: Path) -> bool:
    return site_file.read_bytes().startswith(_MARK.encode())


def write_files(site: EmulatedSite, home: Home, image_bytes: int) -> SiteFiles:
    """Write the bundles, policy, inventory and site.yaml for a site that is being served."""
    files = SiteFiles.of(home)
    for release, name in enumerate(RELEASE_NAMES):
        fixes = RELEASE_NAMES[OLD] if release == FIX else None
        write_bundle(site, home, name, release, fixes=fixes, image_bytes=image_bytes)
    # Power shelves are written one at a time, which takes hours.
    budget = {"budget": {"p90": "12h"}} if site.world.whole_rack else {}
    files.policy.write_text(yaml.safe_dump(POLICY | budget, sort_keys=False))
    _write_inventory(site, files.inventory)
    if site.listeners.authority:
        files.inventory.with_name("ca.pem").write_bytes(site.listeners.authority.pem)

    password = files.inventory.with_name("bmc-password")
    password.touch(mode=0o600)
    password.write_text(site.password)
    login = {"username": USERNAME, "password_file": str(password.relative_to(home.path))}
    services = ("bmc", "nvos", "ssh") if site.os_addresses else ("bmc",)
    settings = {
        "scheduler": {"kind": "http", "url": site.url} if site.has_scheduler else {"kind": "none"},
        **{service: dict(login) for service in services},
        "speed": site.speed,
    }
    if site.switches:
        site.image_store = home.images
        settings |= {"ethernet": dict(login), "image_url": f"{site.url}/images"}
    home.site_file.write_text(_MARK + yaml.safe_dump(settings, sort_keys=False))
    return files


def _write_inventory(site: EmulatedSite, path: Path) -> None:
    columns = ["fabric", "pod", "rack", "name", "kind", "platform", "bmc", "node"]
    columns += ["os", "plane"] if site.switches else ["os"] * bool(site.os_addresses)
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(columns)
        for name, device in site.devices.items():
            pod, node = device.pod, name if device.kind is Kind.COMPUTE else ""
            what = [pod.fabric, pod.name, device.rack, name, device.kind, pod.platform.name]
            where = [site.bmc_addresses[name], node, site.os_addresses.get(name, ""), ""]
            rows.writerow([*what, *where][: len(columns)])
        for name, switch in site.switches.items():
            pods, rack = " ".join(pod.name for pod in switch.pods), f"{switch.fabric}-network"
            what = [switch.fabric, pods, rack, name, Kind.ETHERNET, switch.platform]
            rows.writerow([*what, "", "", site.switch_addresses[name], switch.plane])


def write_bundle(
    site: EmulatedSite,
    home: Home,
    name: str,
    release: int,
    *,
    requires: tuple[str, int] | None = None,
    fixes: str | None = None,
    image_bytes: int = 2048,
) -> Path:
    """Write a bundle of a release, and return its manifest. A higher number is a later release.

    `requires` is the name and the release of a stepping stone, which the devices then insist on.
    With `fixes`, the bundle is a fix for compute trays' BMCs that extends the bundle of that name.
    """
    manifest = home.path / "emulated" / name / "bundle.yaml"
    manifest.parent.mkdir(parents=True, exist_ok=True)
    sorts = {(d.pod.platform.name, d.kind): d for d in site.devices.values()}
    images: list[Mapping[str, object]] = []
    for (_, kind), device in sorts.items():
        platform, carried = device.pod.platform, [f for f in device.families if f.target]
        if fixes:
            carried = [family for family in carried if family.name == FIXED_FAMILY]
        for target in dict.fromkeys(family.target for family in carried):
            parts = [family for family in carried if family.target == target]
            stem = manifest.with_name(re.sub(r"[^\w.-]", "_", f"{platform.name}-{kind}-{target}"))
            image = {
                "file": _write_image(stem, platform, parts, release, image_bytes),
                "platforms": [platform.name],
                "kind": kind.value,
                "target": target,
                "expect": {_pattern(family): family.version(release) for family in parts},
            }
            images.append(image | ({"activation": "controller_reset"} if fixes else {}))
    for system in () if fixes else sorted({switch.platform for switch in site.switches.values()}):
        version, file = SYSTEMS[system].version(release), manifest.with_name(f"{system}.bin")
        file.write_bytes(build_image(Entry(system, 0, release, version), image_bytes))
        where = {"platforms": [system], "kind": Kind.ETHERNET.value, "target": "os"}
        images.append({"file": file.name, **where, "expect": {"os": version}})
    document: dict[str, object] = {"name": name}
    if fixes:
        document["extends"] = fixes
        site.world.fixes.add(release)
    if requires:
        document["requires"], site.world.stones[release] = requires
    manifest.write_text(yaml.safe_dump(document | {"images": images}, sort_keys=False))
    return manifest


def _write_image(
    stem: Path, platform: Platform, parts: list[Family], release: int, size: int
) -> str:
    entries = tuple(
        Entry(f.in_package or f.name, f.identifier, release, f.version(release)) for f in parts
    )
    if parts[0].target in ("nvos", "connectx", "bluefield"):
        path, content = stem.with_name(f"{stem.name}.bin"), build_image(entries[0], size)
    else:
        path = stem.with_name(f"{stem.name}.fwpkg")
        content = build(Package(platform.gpu, entries), stem.parent.name, size)
    path.write_bytes(content)
    if parts[0].target == "hgx":  # NVIDIA's own tool sends it to the HMC only under such a name
        link = path.with_name("nvfwupd") / f"{stem.name.removesuffix('hgx')}HGX.fwpkg"
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(Path("..", path.name))
    return path.name


def _pattern(family: Family) -> str:
    """Return the pattern by which a manifest's `expect` names these parts."""
    if family.expected_as:
        return family.expected_as
    source = {"nvos": "nvos:", "host": "nic:"}.get(family.controller, "")
    return source + (family.ids[0] if family.count == 1 else family.ids[0][:-1] + "*")
