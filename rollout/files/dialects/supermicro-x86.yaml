match:
  - {oem: Supermicro}
  - {vendor: Supermicro, manager_model: ASPEED}
force_update: false
inactive_ids: [Backup_*, Golden_*, Staging_*]
compute:
  targets:
    "*": {uris: ["{expected}"], apply_time: Immediate}
    # Without these parameters an update may wipe the settings, our login among them.
    bmc:
      uris: ["{manager}"]
      parameters:
        Oem:
          Supermicro:
            BMC: {PreserveCfg: true, PreserveSdr: true, PreserveSsl: true, BackupBMC: true}
    bios:
      uris: ["{bios}"]
      parameters:
        Oem:
          Supermicro:
            BIOS: {PreserveME: true, PreserveNVRAM: true, PreserveSMBIOS: true, BackupBIOS: false}
