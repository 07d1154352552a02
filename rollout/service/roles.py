"""Identifies the caller, and lists the lowest role that each use case needs."""

import getpass
import os
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from rollout.model.errors import Forbidden


class Role(IntEnum):
    """Ranks what a caller may do. Each role includes those before it."""

    VIEWER = 1
    OPERATOR = 2
    APPROVER = 3
    ADMIN = 4


# A name in brackets is a part of a use case that needs more than the rest of it.
_ALLOWS = {
    Role.VIEWER: (
        *("inventory.list", "inventory.export", "inventory.as_of"),
        *("inventory.drift", "inventory.history", "inventory.versions", "system.status"),
        *("bundles.list", "bundles.get", "plans.get", "plans.capacity"),
        *("rollouts.list", "rollouts.status", "rollouts.wait", "rollouts.pod", "rollouts.events"),
        *("rollouts.audit", "rollouts.outputs", "rollouts.report"),
        *("pods.holds", "jobs.list", "schedules.list", "schedules.get"),
        *("interruptions.list", "interruptions.reliability", "system.log"),
        *("targets.list", "pins.list", "freezes.list"),
    ),
    Role.OPERATOR: (
        *("inventory.scan", "inventory.exclude", "inventory.include", "inventory.retire"),
        *("bundles.add", "bundles.ban", "bundles.remove", "plans.create"),
        *("rollouts.start", "rollouts.pause", "rollouts.resume"),
        *("rollouts.abort", "rollouts.rollback", "halt.place"),
        *("pods.retry", "pods.skip", "pods.verify", "pods.handoff", "pods.repair"),
        *("jobs.allow", "jobs.disallow", "jobs.ready", "jobs.not_ready"),
        *("interruptions.import_file", "system.doctor"),
        *("schedules.create", "schedules.pause", "schedules.resume"),
        *("schedules.trigger", "schedules.delete"),
        *("pins.add", "freezes.add", "fleet.preview", "fleet.converge", "pods.repair_many"),
    ),
    # These override a safeguard.
    Role.APPROVER: (
        *("rollouts.approve", "rollouts.resume(override_gate)", "rollouts.resume(rebind)"),
        "system.recover",
        *("bundles.promote", "bundles.lift_ban", "halt.lift"),
        *("targets.set", "targets.clear", "pins.lift", "freezes.lift"),
        *("rollouts.start(override_freeze)", "schedules.create(move_target)"),
    ),
    # These run a command on the workers, or choose where the BMC password is sent.
    Role.ADMIN: (
        *("inventory.import_file", "inventory.replace", "inventory.probe", "inventory.scan(repin)"),
        *("plans.create(probes)", "schedules.create(probes)", "system.upgrade_database"),
        "pods.repair(new identity)",
    ),
}
LEAST_ROLE = {action: role for role, actions in _ALLOWS.items() for action in actions}


@dataclass(frozen=True)
class Principal:
    """Identifies the caller. Its name is recorded with every change."""

    name: str
    role: Role

    @classmethod
    def local(cls) -> Self:
        """Return this process's user as an admin, since they can reach the database anyway."""
        try:
            name = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            name = f"uid {os.getuid()}"
        return cls(name, Role.ADMIN)

    def authorize(self, action: str) -> None:
        """Raise Forbidden unless this caller's role allows the action."""
        if self.role < (needed := LEAST_ROLE[action]):
            raise Forbidden(
                f"{action} needs the role {needed.name.lower()}, and {self.name} has "
                f"{self.role.name.lower()}. Ask someone who has that role."
            )
