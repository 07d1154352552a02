# iDRAC 9.
match: [{vendor: Dell*}, {oem: Dell}]
force_update: false
inactive_ids: [Previous-*, Current-*, Available-*]   # Installed-* is what runs
compute:
  cycle:
    action: DellOemChassis.ExtendedReset
    reset_type: PowerCycle
    parameters: {FinalPowerState: "Off"}
    optional: true
  not_cycles: [Chassis.Reset]   # it cycles only the host
  targets:
    "*": {apply_time: Immediate}   # with OnReset the task would not end until the host boots
