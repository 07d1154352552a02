# As ../netbox.yaml, with Ethernet switches too. docs/ethernet.md explains the last three keys.
roles:
  Compute Tray: compute
  NVLink Switch: switch
  Leaf: ethernet
  Spine: ethernet
platforms:
  "GB300*": clemente
  "SN5*": cumulus
  "DCS-*": eos
fabric: "{site}"
pod: "{site}-{rack}"
bmc: "{oob_ip}"
plane: "{cf_plane}"                # a switch that has one is a spine
leaf_pods: "{site}-{cf_serves}"    # here, a custom field that lists racks
switch_os: "{primary_ip}"
