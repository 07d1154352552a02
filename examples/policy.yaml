# Every value here is the default, so keep only the ones that you change.
# docs/files.md explains them.
waves: [1, 2%, 10%, 100%]
stage_while_running: false
reset_controllers_while_running: false
power_on_if_found_off: false
hold_suspects: null          # a score, such as 2
approve_after: []            # the waves that wait for `rollout approve`, such as [1]
on_failure: pause            # or rollback
deadline: null               # such as 12h
max_wait: 7d
windows: []                  # such as [{days: [mon, tue], from: "09:00", to: "17:00", timezone: Europe/Oslo}]
budget:
  p90: 2h
training:
  spare_reserve: 25%
  allow_pause: false
  headroom: 0
  patience: 0s               # such as 12h
limits:
  pods_out: 10%
  pods_staging: 10%
  pods_closing: 10%
  failed_pods: 2%
  failed_devices: 2%
  power_mw_per_minute: null
  upload_gbps: null
canary:
  pods: []
  soak: 1h
  rule_out: null             # 2, 3, 5 or 10
  max_soak: 7d
  probes: []                 # see docs/gates.md
  probe_every: 10m
ethernet:                    # see docs/ethernet.md
  links_down: 0
  exposed_share: 20%
