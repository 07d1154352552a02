"""Drafts a manifest from firmware packages.

A person must finish it, because devices spell versions differently from their packages.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from rollout.files.fwpkg import Package
from rollout.files.images import sha256_of
from rollout.model.errors import InputError

_PREFACE = """\
# A draft. Check each kind and target, and correct `expect` to the component ids and the version
# spellings that your devices report: `rollout inventory list --json` shows them.
"""
# The PLDM identifiers that tell which of NVIDIA's packages this is, and their inventory ids.
_ON_SWITCHES = {0x1B: "MGX_FW_BMC_0", 0x5C: "MGX_FW_FPGA_0", 0xDA: "MGX_FW_CPU_0"}
_ON_THE_HGX = {0x38: "HGX_FW_CPU_*", 0x50: "HGX_FW_FPGA_*", 0xC000: "HGX_FW_GPU_*"}
_BMC, _SWITCH_BIOS = 0x10, 0xDA


def write_draft(out: Path, packages: dict[Path, Package], platforms: Sequence[str]) -> None:
    document = {
        "name": next(iter(packages.values())).version,
        "images": [_image(out, path, package, platforms) for path, package in packages.items()],
    }
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(_PREFACE + yaml.safe_dump(document, sort_keys=False, allow_unicode=True))
    except OSError as error:
        raise InputError(f"--manifest {out}: {error.strerror}. Name a new file.") from None


def _image(out: Path, path: Path, package: Package, platforms: Sequence[str]) -> dict[str, object]:
    identifiers = {component.identifier for component in package.components}
    if identifiers & _ON_SWITCHES.keys():
        kind, target = "switch", "bios" if _SWITCH_BIOS in identifiers else "bmc"
        ids = _ON_SWITCHES
    elif identifiers & _ON_THE_HGX.keys():
        kind, target, ids = "compute", "hgx", _ON_THE_HGX | {_BMC: "HGX_FW_BMC_0"}
    else:
        kind, target, ids = "compute", "bmc", {_BMC: "FW_BMC_0"}
    known = [c for c in package.components if c.identifier in ids]
    expect: dict[str, list[str]] = {}
    for component in known or package.components:
        name = ids.get(component.identifier, f"component 0x{component.identifier:04X}")
        expect.setdefault(name, []).append(component.version)
    return {
        "file": os.path.relpath(path.absolute(), out.absolute().parent),
        "sha256": sha256_of(path),
        "platforms": list(platforms),
        "kind": kind,
        "target": target,
        "expect": expect,
    }
