# A bundle for Ethernet switches. One bundle may also have images for trays.
name: switches-2026.12
images:
  - file: switch-2.0.bin
    platforms: [command]     # or eos, or cumulus
    kind: ethernet
    target: os
    expect: {os: "2.0"}      # exactly as the switch reports it
