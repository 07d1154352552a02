"""Writes a rollout's decisions as events, checks those events, and works out their cost."""

from rollout.planning.audit.audit import AuditInput, Pool, ReplicaId, RuleViolation, audit

Breach, Ground = RuleViolation, AuditInput  # their former names

__all__ = ["AuditInput", "Breach", "Ground", "Pool", "ReplicaId", "RuleViolation", "audit"]
