# Meta's GB300 pod. Its tray counts are assumed to be NVIDIA's reference design.
extends: gb300-nvl72
gpus_needed: 64
