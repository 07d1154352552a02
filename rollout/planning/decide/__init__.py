"""Choosing a rollout's next actions."""

from rollout.planning.decide.decide import decide

__all__ = ["decide"]
