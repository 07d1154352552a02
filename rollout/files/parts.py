"""Matches the parts in a firmware package with the component ids that devices report."""

from rollout.files.fwpkg import Component, Package
from rollout.model.bundle import Image, is_one_of, names
from rollout.model.platform import Kind

_BMC, _SWITCH_BIOS, _EROT = 0x10, 0xDA, 0xFF00
# NVIDIA's PLDM identifiers, and the inventory ids of those parts.
_ON_SWITCHES = {0x1B: "MGX_FW_BMC_0", 0x5C: "MGX_FW_FPGA_0", _SWITCH_BIOS: "MGX_FW_CPU_0"}
_ON_THE_HGX = {0x38: "HGX_FW_CPU_*", 0x50: "HGX_FW_FPGA_*", 0xC000: "HGX_FW_GPU_*"}
_IDS = {
    (Kind.SWITCH, "bmc"): _ON_SWITCHES | {_EROT: "MGX_FW_ERoT_*"},
    (Kind.SWITCH, "bios"): _ON_SWITCHES | {_EROT: "MGX_FW_ERoT_CPU_0"},
    (Kind.COMPUTE, "hgx"): _ON_THE_HGX | {_BMC: "HGX_FW_BMC_0", _EROT: "HGX_FW_ERoT_*"},
    (Kind.COMPUTE, "bmc"): {_BMC: "FW_BMC_0", _EROT: "FW_ERoT_BMC_0"},
}


def guess_target(package: Package) -> tuple[Kind, str]:
    """Return the kind of device and the target that one of NVIDIA's packages is for."""
    identifiers = {component.identifier for component in package.components}
    if identifiers & _ON_SWITCHES.keys():
        return Kind.SWITCH, "bios" if _SWITCH_BIOS in identifiers else "bmc"
    return Kind.COMPUTE, "hgx" if identifiers & _ON_THE_HGX.keys() else "bmc"


def usual_id(kind: Kind, target: str, part: Component) -> str | None:
    """Return the id or glob by which NVIDIA's devices list a part, if it is known."""
    return _IDS.get((kind, target), {}).get(part.identifier)


def stamps_of(image: Image, package: Package) -> dict[str, int]:
    """Return the comparison stamp for each entry of an image's `expect` whose part can be told."""
    stamps = {}
    for pattern in image.expect:
        found = {part.stamp for part in _parts_for(image, pattern, package)}
        if len(found) == 1 and (stamp := found.pop()) is not None:
            stamps[pattern] = stamp
    return stamps


def _parts_for(image: Image, pattern: str, package: Package) -> list[Component]:
    """Find a component's part by its version, or by its id, since devices respell versions."""
    parts = package.components
    by_version = [part for part in parts if is_one_of(part.version, image.expect[pattern])]
    by_id = [
        part
        for part in parts
        if (usual := usual_id(image.kind, image.target, part))
        and (names(usual, pattern) or names(pattern, usual))
    ]
    both = [part for part in by_version if part in by_id]
    return both or by_version or by_id or (parts if len(parts) == len(image.expect) == 1 else [])
