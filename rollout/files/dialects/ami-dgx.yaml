# AMI's BMC, as NVIDIA ships it in the DGX H100.
match: {vendor: AMI, manufacturer: NVIDIA, model: DGX*}
send_empty_targets: false
compute:
  targets:
    hgx: {uris: ["{inventory}/HGX_0"]}   # the GPU tray, though the inventory doesn't list it
