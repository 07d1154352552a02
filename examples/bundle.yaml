# A bundle manifest, for `rollout bundle add`. docs/files.md explains every key.
name: gb300-2026.12
images:
  - file: tray-bmc.fwpkg     # relative to this file; add sha256 to have its hash checked
    platforms: [clemente, gb300-nvl72]
    kind: compute
    target: bmc
    expect:
      FW_BMC_0: GB3-2612-01.0
  - file: tray-hgx.fwpkg
    platforms: [clemente, gb300-nvl72]
    kind: compute
    target: hgx
    expect:
      HGX_FW_BMC_0: GB200Nvl-26.12-1
      HGX_FW_GPU_*: 97.10.4A.00.01
      HGX_FW_FPGA_*: [1.50, 312e3530]   # two spellings of the same version
  - file: switch-bmc.fwpkg
    platforms: [clemente, gb300-nvl72]
    kind: switch
    target: bmc
    expect:
      MGX_FW_BMC_0: 88.0002.2000
