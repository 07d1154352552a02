# Upstream OpenBMC, as Meta's public source builds it for Catalina, Clemente and San Miguel.
match:
  - {manager_model: OpenBmc}
  - {manager_id: bmc, system_id: system}
probe_as: clemente
id_suffix: _[0-9]{1,4}$   # drawn at random whenever the BMC starts
force_update: false       # it refuses any parameter but Targets and the apply time
most_targets: 1
compute: &tray
  identity: "*_PDB"
  cycle: {action: Chassis.Reset, reset_type: PowerCycle, optional: true}
  targets:
    "*": {uris: ["{expected}"], apply_time: OnReset}
    bmc: {uris: ["{manager}"]}
    # The BMC mirrors some of the HMC's components, and passes on an upload to any of them.
    hgx: {uris: ["{first_expected}"], apply_time: Immediate}
switch: *tray
