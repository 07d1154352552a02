"""Kubernetes. It needs the `kubernetes` extra."""
