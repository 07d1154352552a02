"""The procedure that takes a pod's devices through an upgrade."""
