"""The parts of each emulated device, and the two releases that they can run."""

from dataclasses import dataclass

from rollout.model.platform import Kind, Platform

OLD, NEW = 0, 1
RELEASE_NAMES = ("emulated-2026.09", "emulated-2026.12")


@dataclass(frozen=True)
class Family:
    """Parts that take one component image: `HGX_FW_GPU` stands for `HGX_FW_GPU_0` and the rest."""

    name: str
    identifier: int
    count: int
    target: str | None  # the package that carries it, if any
    versions: tuple[str, ...]  # by release; the last holds from then on
    stageable: bool = True

    def version(self, release: int) -> str:
        return self.versions[min(release, len(self.versions) - 1)]


def families(platform: Platform, kind: Kind) -> list[Family]:
    if kind is Kind.SWITCH:
        return [
            Family("MGX_FW_BMC", 0x1B, 1, "bmc", ("88.0002.1950", "88.0002.2000")),
            Family("MGX_FW_ERoT_BMC", 0xFF00, 1, "bmc", ("01.04.0026.0000_n04",)),
            Family("MGX_FW_FPGA", 0x5C, 1, "bmc", ("0.1A", "0.1B")),
            Family("MGX_FW_CPU", 0xDA, 1, None, ("0ACTV_00.01.022",)),
            Family("MGX_FW_NVSwitch", 0xCF, 2, None, ("35_2014_4652",)),
            Family("CPLD", 0, 1, None, ("0.00",), stageable=False),
        ]
    gpus = platform.gpus_per_tray
    return [
        Family("FW_BMC", 0x10, 1, "bmc", ("GB3-2509-02.0", "GB3-2612-01.0")),
        Family("FW_ERoT_BMC", 0xFF00, 1, "bmc", ("01.04.0031.0000_n04",)),
        Family("FW_CPLD", 0, 1, None, ("0x00 0x0b 0x03 0x04",), stageable=False),
        Family("HGX_FW_BMC", 0x10, 1, "hgx", ("GB200Nvl-25.09-7", "GB200Nvl-26.12-1")),
        Family("HGX_FW_ERoT_BMC", 0xFF00, 1, "hgx", ("01.04.0031.0000_n04",)),
        Family("HGX_FW_CPU", 0x38, 2, "hgx", ("02.04.12", "02.06.06")),
        Family("HGX_FW_FPGA", 0x50, 2, "hgx", ("1.44", "1.50")),
        Family("HGX_FW_GPU", 0xC000, gpus, "hgx", ("97.10.3E.00.05", "97.10.4A.00.01")),
    ]
