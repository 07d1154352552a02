"""Computes the statistics that decide whether a rollout may go on."""

from rollout.planning.gates.failures import Evidence, budget_alarm, is_late, nearest_rank

__all__ = ["Evidence", "budget_alarm", "is_late", "nearest_rank"]
