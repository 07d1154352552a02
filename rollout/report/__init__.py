"""Renders plans, rollouts and the inventory for people to read."""
