"""Talking to devices, and the procedure that takes a pod through an upgrade."""
