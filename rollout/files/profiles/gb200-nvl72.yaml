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
  upload_gap: 30s   # with overlap_writes: two uploads at once can exhaust a BMC's memory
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
  busy: 15m         # for someone else's update or a background copy to end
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
  needs_ac_cycle: true
  nvlinks_per_gpu: 18
  targets:          # in the order that they are sent
    bmc: {controller: bmc}
    hgx: {controller: hmc}
    bios: {controller: bmc}
    cpld: {controller: bmc}
    regulator: {controller: bmc}
    connectx: {via: flint, controller: host}
    bluefield: {via: flint, controller: host}

switch:
  targets:
    bmc: {controller: bmc}
    bios: {controller: bmc}
    cpld:           # through NVOS, CPLD1 stands for them all
      {via: nvos_firmware, part: CPLD1, folder: /host/fw-images/cpld, unpack_as: .vme, controller: nvos}
    nvos: {via: nvos_image, folder: /host/nos-images, controller: nvos}

power:
  targets:
    pmc: {via: raw_push, activates_itself: true}
    psu: {via: raw_push, activates_itself: true}
