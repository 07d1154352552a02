"""Writes a rollout's decisions as events, checks those events, and works out their cost."""

from rollout.planning.audit.audit import Ground, Pool, ReplicaId, RuleViolation, audit

Breach = RuleViolation  # its former name

__all__ = ["Breach", "Ground", "Pool", "ReplicaId", "RuleViolation", "audit"]
