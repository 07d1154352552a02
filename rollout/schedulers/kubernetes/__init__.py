"""This package adapts Kubernetes to the scheduler interface. It needs the `kubernetes` extra."""
