"""Firmware rollouts for GPU training fleets. These names are the Python API: see docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollout.connection import connect
    from rollout.model.documents.events import (
        DeviceEvent,
        GateEvent,
        JobEvent,
        PodEvent,
        ReplicaEvent,
        RolloutEvent,
        StateEvent,
    )
    from rollout.model.errors import (
        Conflict,
        FailedError,
        Forbidden,
        InputError,
        Invalid,
        NotFound,
        Unauthenticated,
        Unavailable,
    )
    from rollout.model.plan import Plan
    from rollout.model.policy import Policy
    from rollout.model.states import RolloutState
    from rollout.model.status import Status
    from rollout.service.calling import Async, Blocking
    from rollout.service.confirmation import ConfirmationRequired
    from rollout.service.plans import PlanSpec
    from rollout.service.roles import Principal, Role
    from rollout.service.site import Site

__all__ = [
    "Async",
    "Blocking",
    "ConfirmationRequired",
    "Conflict",
    "DeviceEvent",
    "FailedError",
    "Forbidden",
    "GateEvent",
    "InputError",
    "Invalid",
    "JobEvent",
    "NotFound",
    "Plan",
    "PlanSpec",
    "PodEvent",
    "Policy",
    "Principal",
    "ReplicaEvent",
    "Role",
    "RolloutEvent",
    "RolloutState",
    "Site",
    "StateEvent",
    "Status",
    "Unauthenticated",
    "Unavailable",
    "connect",
]

# From the cheapest to import to the dearest.
_MODULES = (
    "model.errors",
    "model.states",
    "service.calling",
    "service.confirmation",
    "service.roles",
    "model.documents.events",
    "model.plan",
    "model.policy",
    "model.status",
    "service.site",
    "connection",
    "service.plans",
)


def __getattr__(name: str) -> object:
    """Import a public name on first use, since every command and workflow imports this package."""
    if name in __all__:
        for path in _MODULES:
            if hasattr(module := import_module(f"rollout.{path}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'rollout' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
