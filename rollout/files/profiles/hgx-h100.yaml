# One air-cooled server is a pod.
extends: gb200-nvl72
gpu: H100
racks: 0            # it shares one
compute_trays: 1
gpus_per_tray: 8
switch_trays: 0
gpus_needed: 8
kw: 10
liquid_cooled: false
compute:
  needs_ac_cycle: false   # where a server has none, its BMC is restarted while the host is off
switch: null
power: null
