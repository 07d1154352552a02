"""Defines the data that the live page of the fleet is made from."""

from dataclasses import dataclass
from datetime import datetime

from rollout.model.documents.fleet import FleetStatus
from rollout.model.documents.rollouts import RolloutSummary
from rollout.model.status import Status


@dataclass(frozen=True)
class EndedRollout:
    summary: RolloutSummary  # with the pods of its rollback, if it had one
    ended_at: datetime


@dataclass(frozen=True)
class Overview:
    fleet: FleetStatus
    live: list[Status]
    ended: list[EndedRollout]  # the latest few, newest first
