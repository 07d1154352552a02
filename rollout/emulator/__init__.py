"""This package emulates a site's devices and scheduler in one process, over real sockets.

Start reading at `site.py`. `hardware.py` models a device, and `record.py` lists the unsafe actions
that the emulator watches for.
"""
