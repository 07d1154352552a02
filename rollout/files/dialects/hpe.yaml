# iLO 5.
match: [{vendor: HPE}, {oem: Hpe}]
unverified: >-
  a raw push to iLO is unverified, and may be refused after the drain.
  With image_url in site.yaml, iLO fetches the image itself
force_update: false
send_empty_targets: false
busy_when:   # it may start no task for an update
  Oem.Hpe.State: [Uploading, Verifying, Writing, Updating, Busy]
compute:
  boot_field: Oem.Hpe.PostState
  booted: [FinishedPost, InPostDiscoveryComplete]
  targets:
    "*": {via: [multipart, simple_update, raw_push]}
