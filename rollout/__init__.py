"""Firmware rollouts for GPU training fleets."""
