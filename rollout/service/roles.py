"""Identifies the caller, and lists the lowest role that each use case needs."""

import os
import pwd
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
        *("targets.list", "pins.list", "freezes.list", "system.names"),
        *("pages.fleet", "pages.rollout"),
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
        *("inventory.probe", "files.upload"),
    ),
    # These override a safeguard.
    Role.APPROVER: (
        *("rollouts.approve", "rollouts.resume(override_gate)", "system.recover"),
        *("plans.create(looser)", "schedules.create(looser)", "rollouts.resume(looser)"),
        *("bundles.promote", "bundles.lift_ban", "halt.lift"),
        *("targets.set", "targets.clear", "pins.lift", "freezes.lift"),
        *("rollouts.start(override_freeze)", "schedules.create(move_target)"),
        *("rollouts.rollback(untried)", "pods.retry(unopened wave)"),
        *("bundles.add(banned)", "bundles.remove(banned)"),
    ),
    # These give access, run a command on the workers, or choose where a password is sent.
    Role.ADMIN: (
        *("inventory.import_file", "inventory.replace", "inventory.scan(repin)"),
        *("plans.create(probes)", "schedules.create(probes)", "system.upgrade_database"),
        *("pods.repair(new identity)", "inventory.probe(address)", "rollouts.resume(rebind)"),
        *("tokens.create", "tokens.list", "tokens.revoke", "inventory.replace(address)"),
    ),
}
LEAST_ROLE = {action: role for role, actions in _ALLOWS.items() for action in actions}

# What runs on a worker, or is sent a password, is not held in by the pods that it was given for.
_REACH_PAST_A_FABRIC = {
    *("plans.create(probes)", "schedules.create(probes)", "inventory.probe(address)"),
    *("inventory.replace(address)", "rollouts.resume(rebind)"),
}


@dataclass(frozen=True)
class Principal:
    """Identifies the caller. Its name is recorded with every change."""

    name: str
    role: Role
    fabrics: tuple[str, ...] = ()  # that the caller is limited to, if any; see `scopes.py`

    @classmethod
    def local(cls) -> Self:
        """Return this process's user as an admin, since they can reach the database anyway."""
        try:
            name = pwd.getpwuid(os.getuid()).pw_name  # anyone can set $USER
        except KeyError:  # a container's user may have no name
            name = f"uid {os.getuid()}"
        return cls(name, Role.ADMIN)

    @property
    def limit(self) -> str:
        return f"{self.name} is limited to {', '.join(self.fabrics)}"

    def may(self, action: str) -> bool:
        return action in LEAST_ROLE and self.role >= LEAST_ROLE[action]

    def authorize(self, action: str, why: str = "") -> None:
        """Raise Forbidden unless this caller's role allows the action. `why` opens the message."""
        if action not in LEAST_ROLE:
            raise Forbidden(f"No role allows {action}.")
        if not self.may(action):
            raise Forbidden(
                f"{why}{action} needs the role {LEAST_ROLE[action].name.lower()}, and {self.name} "
                f"has {self.role.name.lower()}. Ask someone who has that role."
            )
        if action in _REACH_PAST_A_FABRIC:
            self.require_whole_site(action)

    def require_whole_site(self, action: str) -> None:
        if self.fabrics:
            raise Forbidden(
                f"{action} concerns the whole site, and {self.limit}. Ask someone whose token "
                "isn't limited to fabrics."
            )
