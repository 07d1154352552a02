# NVIDIA's reference rack. The other shipped profiles extend it.
gpu: GB200
racks: 1
compute_trays: 18
gpus_per_tray: 4
switch_trays: 9
gpus_needed: 72
kw: 120

times:
  # From examples in NVIDIA's guides.
  tray_write: 10m30s
  arm: 75s
  upload_gap: 30s   # two uploads at once can exhaust a BMC's memory
  aux_cycle: 4m
  host_boot: 7m
  controller_reset: 3m
  shelf_write: 20m
  # Assumed.
  nic_write: 3m
  power_off: 30s
  switch_write: 10m
  switch_restart: 5m
  verify: 2m

deadlines:
  busy: 10m         # for someone else's update or a background copy to end
  drain: 30m
  write: 45m        # a BMC cancels a hung write by itself after about 21 minutes
  shelf_write: 1h
  power_off: 10m
  restart: 30m
  boot: 35m
  verify: 10m

faults:             # assumed
  stalled_write: 0.01
  stall: 21m
  slow_restart: 0.005
  slow_by: 20m
  dead_tray: 0.002

compute:
  identity: /redfish/v1/Chassis/PDB_0
  system: /redfish/v1/Systems/System_0
  manager: /redfish/v1/Managers/BMC_0
  other_managers: {hmc: /redfish/v1/Managers/HGX_BMC_0}
  processors: /redfish/v1/Systems/HGX_Baseboard_0/Processors
  nvlinks_per_gpu: 18
  write_protect: /redfish/v1/Chassis/Chassis_0
  leak_detectors: /redfish/v1/Chassis/Chassis_0/ThermalSubsystem/LeakDetection/LeakDetectors
  cycle:
    uri: /redfish/v1/Chassis/BMC_0/Actions/Oem/NvidiaChassis.AuxPowerReset
    reset_type: AuxPowerCycle
  back_when: [/redfish/v1/UpdateService/FirmwareInventory/HGX_FW_BMC_0]   # the HMC comes last
  booted: [OSRunning]
  targets:          # in the order that they are sent
    bmc: {uris: [], controller: bmc}
    hgx: {uris: [/redfish/v1/Chassis/HGX_Chassis_0], controller: hmc}
    connectx: {via: flint, controller: host}
    bluefield: {via: flint, controller: host}

switch:
  identity: /redfish/v1/Systems/System_0
  system: /redfish/v1/Systems/System_0
  manager: /redfish/v1/Managers/BMC_0
  cycle:
    uri: /redfish/v1/Systems/System_0/Actions/ComputerSystem.Reset
    reset_type: PowerCycle
  targets:
    bmc: {uris: [], controller: bmc}
    bios: {uris: [], controller: bmc}
    cpld:           # through NVOS, CPLD1 stands for them all
      {via: nvos_firmware, part: CPLD1, folder: /host/fw-images/cpld, unpack_as: .vme, controller: nvos}
    nvos: {via: nvos_image, folder: /host/nos-images, controller: nvos}

power:
  targets:          # LiteOn's shelves also need `push_uri: /redfish/v1/UpdateService`
    pmc: {via: raw_push, activates_itself: true}
    psu: {via: raw_push, activates_itself: true}
