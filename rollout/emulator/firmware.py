"""Define the parts of each emulated device, and the releases that they can run."""

from dataclasses import dataclass, replace

from rollout.model.platform import Kind, Platform

# A release is a number, which is also its comparison stamp and its security version. Any number
# above these three is a later release.
OLD, NEW, FIX = 0, 1, 2
RELEASE_NAMES = ("emulated-2026.09", "emulated-2026.12", "emulated-2026.09-bmc-fix")
# The fix is for compute trays' BMCs alone.
FIXED_FAMILY, FIXED_VERSION = "FW_BMC", "GB3-2612-01.1"


@dataclass(frozen=True)
class Family:
    """A family is the parts that take one image: `HGX_FW_GPU` covers every `HGX_FW_GPU_n`."""

    name: str
    identifier: int
    count: int
    target: str | None  # the package that carries it, if any
    versions: tuple[str, ...]  # old and new; one stands for both
    stageable: bool = True
    named: str = "{name}_{index}"
    in_package: str | None = None  # NVIDIA's name for it there, which its own tool goes by
    expected_as: str | None = None  # how a manifest names it, where that is not by its ids
    owner: str | None = None  # its controller, where its name doesn't say

    def version(self, release: int) -> str:
        if release == FIX and self.name == FIXED_FAMILY:
            return FIXED_VERSION
        if release > FIX and len(self.versions) > 1:
            return f"{self.versions[-1]}-r{release}"
        return self.versions[-1 if release == NEW else 0]

    def stamp(self, release: int) -> int:
        return OLD if release == FIX and self.name != FIXED_FAMILY else release

    @property
    def ids(self) -> list[str]:
        return [self.named.format(name=self.name, index=i, number=i + 1) for i in range(self.count)]

    @property
    def controller(self) -> str:
        if self.owner:
            return self.owner
        by_target = {"cpld": "nvos", "nvos": "nvos", "connectx": "host", "bluefield": "host"}
        return "hmc" if self.name.startswith("HGX_") else by_target.get(self.target or "", "bmc")


def families(platform: Platform, kind: Kind, whole_rack: bool) -> list[Family]:
    """Return a device's parts. Only a `whole_rack` has those that Redfish can't reach."""
    every = {Kind.SWITCH: _SWITCH, Kind.POWER: _SHELF}.get(kind) or _tray(platform.gpus_per_tray)
    return [
        replace(family, in_package=_IN_PACKAGE.get(family.name))
        for family in every
        if whole_rack or family.controller in ("bmc", "hmc")
    ]


_IN_PACKAGE = {
    "FW_BMC": "BMC",
    "FW_ERoT_BMC": "ERoT",
    "HGX_FW_BMC": "HMC",
    "HGX_FW_ERoT_BMC": "ERoT",
    "HGX_FW_CPU": "SBIOS",
    "HGX_FW_FPGA": "SMR",
    "HGX_FW_GPU": "GPU",
}

_SWITCH = [
    Family("MGX_FW_BMC", 0x1B, 1, "bmc", ("88.0002.1950", "88.0002.2000")),
    Family("MGX_FW_ERoT_BMC", 0xFF00, 1, "bmc", ("01.04.0026.0000_n04",)),
    Family("MGX_FW_FPGA", 0x5C, 1, "bmc", ("0.1A", "0.1B")),
    Family("MGX_FW_CPU", 0xDA, 1, None, ("0ACTV_00.01.022",)),
    Family("MGX_FW_NVSwitch", 0xCF, 2, None, ("35_2014_4652",)),
    Family("CPLD", 0, 1, None, ("0.00",), stageable=False),
    Family(
        "SWCPLD",
        0x3000,
        3,
        "cpld",
        ("CPLD000370_REV0600", "CPLD000370_REV0700"),
        False,
        "CPLD{number}",
    ),
    Family("NVOS", 0, 1, "nvos", ("nvos-25.02.2445", "nvos-25.02.2579"), False, "image"),
]
_SHELF = [
    Family("FW_PMC", 0x10, 1, "pmc", ("3.2.4", "3.3.0"), False, "{name}_primary"),
    Family("FW_PMC_alt", 0x10, 1, None, ("3.2.4",), False, "{name}"),
    Family("FW_PSU", 0x20, 6, "psu", ("01040104", "01050105"), False, "{name}_{number}"),
]


def _tray(gpus: int) -> list[Family]:
    return [
        Family("FW_BMC", 0x10, 1, "bmc", ("GB3-2509-02.0", "GB3-2612-01.0")),
        Family("FW_ERoT_BMC", 0xFF00, 1, "bmc", ("01.04.0026.0000_n04", "01.04.0031.0000_n04")),
        Family("FW_CPLD", 0, 1, None, ("0x00 0x0b 0x03 0x04",), stageable=False),
        Family("HGX_FW_BMC", 0x10, 1, "hgx", ("GB200Nvl-25.09-7", "GB200Nvl-26.12-1")),
        Family("HGX_FW_ERoT_BMC", 0xFF00, 1, "hgx", ("01.04.0031.0000_n04",)),
        Family("HGX_FW_CPU", 0x38, 2, "hgx", ("02.04.12", "02.06.06")),
        Family("HGX_FW_FPGA", 0x50, 2, "hgx", ("1.44", "1.50")),
        Family("HGX_FW_GPU", 0xC000, gpus, "hgx", ("97.10.3E.00.05", "97.10.4A.00.01")),
        Family("ConnectX8", 1, 2, "connectx", ("40.45.3048", "40.46.3006"), stageable=False),
        Family("BlueField3", 1, 1, "bluefield", ("32.41.1300", "32.46.3048"), stageable=False),
    ]
