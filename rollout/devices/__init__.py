"""This package talks to devices, and takes a pod's devices through an upgrade."""
