"""This package takes a pod's devices through an upgrade. Start reading at `procedure.py`."""
