# NVIDIA's fork of bmcweb, on its own trays and switches and on other makers'.
match:
  - {vendor: NVIDIA}
  - {oem: Nvidia, manager_model: OpenBmc}
  - {oem: Nvidia, manager_id: bmc, system_id: system}   # with upstream's ids
probe_as: gb200-nvl72
stable_ids: true
# Uploads go by multipart alone, since these BMCs force whatever comes by raw push.
compute:
  identity: PDB_0
  not_cycles: [Chassis.Reset]   # only AuxPowerReset is known to activate firmware
  booted: [OSRunning]
  targets:
    hgx: {uris: ["{gpu_baseboard}"]}
