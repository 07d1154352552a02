"""A rollout's events: how they are written, checked and priced."""

from rollout.planning.audit.audit import Breach, Ground, Pool, ReplicaId, audit

__all__ = ["Breach", "Ground", "Pool", "ReplicaId", "audit"]
