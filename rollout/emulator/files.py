"""The files that an operator would have for a real site: inventory, bundles and settings."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from rollout.emulator.bmc import USERNAME
from rollout.emulator.firmware import NEW, OLD, RELEASE_NAMES, families
from rollout.emulator.packages import Entry, Package, build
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
    inventory: Path
    policy: Path
    bundle: Path
    earlier_bundle: Path
    bundle_name: str = RELEASE_NAMES[NEW]

    @classmethod
    def of(cls, home: Home) -> "SiteFiles":
        folder = home.path / "emulated"
        new, old = (folder / RELEASE_NAMES[release] / "bundle.yaml" for release in (NEW, OLD))
        return cls(folder / "inventory.csv", folder / "policy.yaml", new, old)


def refuse_real_home(home: Home) -> None:
    """Emulated devices and a `speed` must never get into a real site's home."""
    in_use = home.site_file.exists() or (home.path / "inventory.db").exists()
    if in_use and not (home.site_file.exists() and _is_ours(home.site_file)):
        raise InputError(
            f"{home.path} is the home of another site. Give the emulator its own with --home."
        )


def _is_ours(site_file: Path) -> bool:
    return site_file.read_bytes().startswith(_MARK.encode())


def write_files(site: EmulatedSite, home: Home, image_bytes: int) -> SiteFiles:
    files = SiteFiles.of(home)
    platforms = list({pod.platform.name: pod.platform for pod in site.pods.values()}.values())
    _write_bundle(files.bundle, NEW, platforms, image_bytes)
    _write_bundle(files.earlier_bundle, OLD, platforms, image_bytes)
    files.policy.write_text(yaml.safe_dump(POLICY, sort_keys=False))
    with files.inventory.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["fabric", "pod", "rack", "name", "kind", "platform", "bmc", "node"])
        for name, device in site.devices.items():
            pod, node = device.pod, name if device.kind is Kind.COMPUTE else ""
            place = [pod.fabric, pod.name, device.rack]
            rows.writerow(
                [*place, name, device.kind, pod.platform.name, f"{site.url}/bmc/{name}", node]
            )

    password = files.inventory.with_name("bmc-password")
    password.touch(mode=0o600)
    password.write_text(site.password)
    settings = {
        "scheduler": {"kind": "http", "url": site.url} if site.has_scheduler else {"kind": "none"},
        "bmc": {"username": USERNAME, "password_file": str(password.relative_to(home.path))},
        "speed": site.speed,
    }
    home.site_file.write_text(_MARK + yaml.safe_dump(settings, sort_keys=False))
    return files


def _write_bundle(
    manifest: Path, release: int, platforms: list[Platform], image_bytes: int
) -> None:
    manifest.parent.mkdir(parents=True, exist_ok=True)
    images = []
    for platform in platforms:
        for kind in (kind for kind in (Kind.COMPUTE, Kind.SWITCH) if platform.trays(kind)):
            carried = [family for family in families(platform, kind) if family.target]
            for target in dict.fromkeys(family.target for family in carried):
                parts = [family for family in carried if family.target == target]
                entries = (Entry(f.name, f.identifier, release, f.version(release)) for f in parts)
                package = Package(platform.gpu, tuple(entries))
                name = re.sub(r"[^\w.-]", "_", f"{platform.name}-{kind}-{target}.fwpkg")
                manifest.with_name(name).write_bytes(
                    build(package, RELEASE_NAMES[release], image_bytes)
                )
                images.append(
                    {
                        "file": name,
                        "platforms": [platform.name],
                        "kind": kind.value,
                        "target": target,
                        "expect": {f"{f.name}_*": f.version(release) for f in parts},
                    }
                )
    document = {"name": RELEASE_NAMES[release], "images": images}
    manifest.write_text(yaml.safe_dump(document, sort_keys=False))
