# Meta's GB300 pod. Its tray counts and Redfish dialect are assumed to be NVIDIA's reference design.
extends: gb300-nvl72
gpus_needed: 64
