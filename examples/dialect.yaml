# A dialect for a made-up vendor. Put it in the `dialects/` folder of the home.
# docs/dialects.md explains every key.
match: {vendor: Acme*}
force_update: false              # this controller refuses ForceUpdate, and downgrades without it
compute:
  cycle: {action: AcmeChassis.ColdReset, reset_type: Unplug}
  boot_field: Oem.Acme.HostState
  booted: [Running]
  targets:
    "*": {apply_time: OnReset}
    bmc:
      uris: ["{manager}"]
      parameters: {Oem: {Acme: {KeepSettings: true}}}
