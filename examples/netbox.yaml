# Maps NetBox's fields to the inventory. docs/inventory.md explains every key.
# Use it with `rollout inventory import FILE-OR-ADDRESS --netbox netbox.yaml`.
roles:                     # a role's name or slug; devices with other roles are ignored
  Compute Tray: compute
  NVLink Switch: switch
  Power Shelf: power
platforms:                 # globs that match the compute trays' device type
  "GB300*": clemente
  "GB200*": gb200-nvl72
fabric: "{site}"
pod: "{site}-{rack}"
bmc: "{oob_ip}"
