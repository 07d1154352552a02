# One server is a pod. The Redfish dialect is unverified, and differs between server makers.
extends: gb200-nvl72
gpu: H100
racks: 0            # it shares one
compute_trays: 1
gpus_per_tray: 8
switch_trays: 0
gpus_needed: 8
kw: 10
compute:
  identity: /redfish/v1/Chassis/Chassis_0
  leak_detectors: null
  back_when: []
  cycle:            # there is no aux power: restart the BMC while the host is off
    uri: /redfish/v1/Managers/BMC_0/Actions/Manager.Reset
    reset_type: GracefulRestart
switch: null
power: null
