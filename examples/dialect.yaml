# A dialect for a made-up maker. Put it in `dialects/` in the home. docs/dialects.md has every key.
match: {vendor: Acme*}
force_update: false              # it refuses ForceUpdate, and takes older firmware without it
compute:
  cycle: {action: AcmeChassis.ColdReset, reset_type: Unplug}
  boot_field: Oem.Acme.HostState
  booted: [Running]
  targets:
    "*": {apply_time: OnReset}
    bmc:
      uris: ["{manager}"]
      parameters: {Oem: {Acme: {KeepSettings: true}}}
