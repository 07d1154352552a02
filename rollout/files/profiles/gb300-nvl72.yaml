# NVIDIA's reference rack.
extends: gb200-nvl72
gpu: GB300
kw: 135
