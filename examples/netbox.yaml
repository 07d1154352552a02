# For `rollout inventory import FILE-OR-ADDRESS --netbox netbox.yaml`.
roles:                     # by name or slug; devices of other roles are passed over
  Compute Tray: compute
  NVLink Switch: switch
  Power Shelf: power
platforms:                 # by the compute trays' device type, with globs
  "GB300*": clemente
  "GB200*": gb200-nvl72
fabric: "{site}"
pod: "{site}-{rack}"
bmc: "{oob_ip}"
