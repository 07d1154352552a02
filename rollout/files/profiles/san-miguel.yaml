# Meta's Vera Rubin pod. Its tray counts are assumed to be NVIDIA's reference design.
extends: gb200-nvl72
gpu: Vera Rubin
gpus_needed: 64
kw: 170
