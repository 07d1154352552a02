# For a controller that no other dialect matches. It assumes only what the Redfish standard says.
match: [{}]
unverified: no dialect matches it, so it is taken to follow the Redfish standard
compute: &any_device
  targets:
    "*": {via: [multipart, simple_update, raw_push]}
    hgx: {uris: ["{gpu_baseboard_if_any}"]}
switch: *any_device
