# yaml-language-server: $schema=site.schema.json
#
# One site's settings. Paths are relative to this folder, and ROLLOUT_* variables override any key,
# with __ between levels. Remove a line's "# " to use it. `rollout doctor` checks the result.

## What runs the jobs: slurm, kubernetes or http. With none, every pod is taken to be idle.
## Nothing can be planned until you choose.
# scheduler:
#   kind: slurm
  ## For http, its address, and where its token is.
  # url: https://scheduler.example
  # token_env: SCHEDULER_TOKEN
  ## For kubernetes, where it is not the usual one.
  # context: training
  ## For slurm or kubernetes, the jobs that may be moved. `rollout job list` shows the effect.
  # rules:
  #   - match: {qos: preempt*}
  #     movable: true

## How to log in to the BMCs. The password itself never goes here.
bmc:
  username: admin
  password_env: BMC_PASSWORD  # or password_file, or password_command
  ## Without an authority, each certificate is pinned at the first scan.
  # ca_file: bmc-ca.pem
  ## Other logins, by platform or by a glob of the device's name.
  # platforms:
  #   catalina: {password_file: catalina.secret}
  # devices:
  #   "pod-07-*": {password_command: [vault, kv, get, -field=password, "bmc/{device}"]}

## For devices with an `os` address: NVOS and CPLDs on switches, and network cards and the
## NVLink fabric check on compute trays.
# nvos: {username: admin, password_env: NVOS_PASSWORD}
# ssh: {username: ops, key_file: ops.key, sudo: true}

## For Ethernet switches. `eos` and `cumulus` need the login, and fetch their images from
## `image_url`, a web server for the image store. The platform `command` needs the command.
# ethernet:
#   username: admin
#   password_env: SWITCH_PASSWORD
#   command: [./switch-driver]
# image_url: https://images.example/rollout

## Your own checks, before a tray or a pod goes back to work.
# health:
#   dcgm: {command: [ssh, "{node}", dcgmi, diag, -r, "1"]}
#   nccl: {command: [./nccl-test, "{nodes}"], per: pod, deadline: 15m}

## Your own steps: after_drain, before_power_on, after_boot and burn_in.
# hooks:
#   before_power_on: {command: [./set-boot-image, "{node}", "{bundle}"], deadline: 5m}

## The default policy. Its windows and approvals apply to every plan.
# policy: policy.yaml

## Whoever planned or started a rollout may not approve it.
# approvals:
#   two_person: true

## Single sign-on for `rollout api`, beside its own tokens.
# api:
#   oidc:
#     issuer: https://login.example
#     audience: rollout
#     groups:
#       fleet-sre: operator
#       hall-a-leads: {role: approver, fabrics: [hall-a]}

## Let scans accept replaced trays, so that `rollout converge` can repair them unattended.
# accept_new_serials: true

## Who hears of pauses, gates, quarantines and the end.
# webhooks:
#   oncall: {url_env: SLACK_WEBHOOK, format: slack}

## How many of a pod's GPUs a replica uses, where that is not what its profile says.
# platforms:
#   gb200-nvl72: {gpus_needed: 64}

## For more than one machine. Without these, `rollout serve` keeps everything in this folder.
# database: postgresql://rollout@db.example/rollout
# image_store: /shared/rollout/images
# temporal:
#   address: temporal.example:7233
#   namespace: rollout
#   api_key_env: TEMPORAL_API_KEY
#   ui: https://temporal-ui.example
