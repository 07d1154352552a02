# XClarity Controller.
match: [{vendor: Lenovo}, {oem: Lenovo}]
force_update: false
ignore_write_protected: true   # every part says so, even those that it updates
compute:
  boot_field: Oem.Lenovo.SystemStatus
  booted: [OSBooted, BootingOSOrInUndetectedOS]
  targets:
    "*": {apply_time: Immediate}
