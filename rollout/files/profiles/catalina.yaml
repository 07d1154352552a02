# Meta's two-rack GB200 pod.
extends: gb200-nvl72
racks: 2
compute_trays: 36
gpus_per_tray: 2
switch_trays: 18
gpus_needed: 64
