# NVIDIA's HMC behind Supermicro's own build of NVIDIA's BMC.
extends: nvidia
match: {vendor: Supermicro, oem: Nvidia, manager_model: OpenBmc}
unverified: whether its BMC restarts by itself once it is written is unverified
