"""Chooses a rollout's next actions. Start reading at decide.py."""

from rollout.planning.decide.decide import decide

__all__ = ["decide"]
