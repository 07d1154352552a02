match: {manufacturer: LITE-ON*}
power:
  targets:
    "*": {push_uri: /redfish/v1/UpdateService}
