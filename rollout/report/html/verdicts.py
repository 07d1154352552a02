"""Sums up in a few words whether the fleet, or one rollout, needs a person."""

from dataclasses import dataclass
from typing import Literal

from rollout.model.documents.fleet import Attention, AttentionKind, FleetStatus
from rollout.model.states import PauseCause, RolloutState
from rollout.model.status import Status
from rollout.model.text import command, count
from rollout.report.switches import switch_count, switch_states

# urgent: work has stopped, or hardware is out of service. notice: it needs a person, but can wait.
Level = Literal["urgent", "notice", "well", "neutral"]

# Each kind's level, its heading, and the noun that counts its subjects.
_KINDS: dict[AttentionKind, tuple[Level, str, str]] = {
    "restored": ("urgent", "The database was restored", ""),
    "halt": ("urgent", "Everything is halted", ""),
    "stalled": ("urgent", "{} stalled", "rollout"),
    "approval": ("notice", "{} waiting for approval", "rollout"),
    "paused": ("urgent", "{} paused", "rollout"),
    "site_fault": ("urgent", "{} held up by a site fault", "rollout"),
    "banned_target": ("urgent", "{} banned", "target"),
    "banned_bundle": ("urgent", "{} on a banned bundle", "pod"),
    "schedule": ("notice", "{} unfinished", "scheduled run"),
    "quarantined": ("urgent", "{} quarantined", "pod"),
    "switch_failed": ("urgent", "{} out of service", "Ethernet device"),
    "switch_drained": ("notice", "{} drained by someone else", "spine"),
    "switch_off_target": ("notice", "{} off target", "Ethernet device"),
    "powered_off": ("urgent", "{} left powered off", "device"),
    "other_hardware": ("notice", "{} with other hardware", "slot"),
    "replaced": ("notice", "{} replaced", "device"),
    "held": ("notice", "{} held", "device"),
    "unknown": ("notice", "{} never scanned", "device"),
    "off_baseline": ("notice", "{} off baseline", "device"),
    "off_target": ("notice", "{} off target", "pod"),
}


@dataclass(frozen=True)
class Verdict:
    level: Level
    headline: str


@dataclass(frozen=True)
class Task:
    """Describes one thing that needs a person."""

    level: Level
    heading: str
    item: Attention
    names_rollouts: bool  # so its subjects have pages

    @property
    def detail(self) -> str:
        """Return what the item says, unless the heading has said it."""
        what = self.item.what.removeprefix("stalled: ")
        return "" if what in self.heading else what


def tasks_of(fleet: FleetStatus) -> list[Task]:
    """Return what needs a person, with all that is urgent before all that can wait."""
    tasks = [
        Task(level, heading.format(count(len(item.subjects), noun)), item, noun == "rollout")
        for item in fleet.attention
        for level, heading, noun in [_KINDS[item.kind]]
    ]
    return sorted(tasks, key=lambda task: task.level != "urgent")


def fleet_verdict(fleet: FleetStatus) -> Verdict:
    if tasks := tasks_of(fleet):
        more = f", and {count(len(tasks) - 1, 'other thing')}" if tasks[1:] else ""
        first = tasks[0].heading
        return Verdict(tasks[0].level, f"Needs a person: {first[0].lower()}{first[1:]}{more}")
    if not (fleet.pods or fleet.devices.total):
        return Verdict("neutral", "The inventory is empty")
    return Verdict("well", "Nothing needs a person")


def rollout_verdict(status: Status) -> Verdict:
    if trouble := _trouble(status):
        return Verdict(trouble[0], f"Needs a person: {trouble[1]}")
    if status.state is RolloutState.COMPLETE:
        return Verdict("well", "Complete")
    if status.state.ended:
        return Verdict("neutral", f"Ended: {status.state.replace('_', ' ')}")
    if status.rollback or status.aborting:
        return Verdict("neutral", "Rolling back" if status.rollback else "Being aborted")
    return Verdict("well", "Running, and needs nobody")


def _trouble(status: Status) -> tuple[Level, str] | None:
    """Return the worst thing about a rollout that needs a person, if there is one."""
    states, switches = status.pods_by_state(), switch_states(status.switches)
    awaits_approval = status.pause_cause is PauseCause.APPROVAL
    is_paused, is_halted = (
        status.state is RolloutState.PAUSED,
        status.pause_cause is PauseCause.HALT,
    )
    left_behind = sum(len(p.failed_devices) for p in status.pods.values() if p.state != "blocked")
    troubles: list[tuple[object, Level, str]] = [
        (status.stalled, "urgent", "stalled"),
        (is_paused and not awaits_approval, "urgent", "halted" if is_halted else "paused"),
        (status.site_fault and not status.state.ended, "urgent", "held up by a site fault"),
        (states["quarantined"], "urgent", f"{count(states['quarantined'], 'pod')} quarantined"),
        (switches["quarantined"], "urgent", f"{switch_count(switches['quarantined'])} failed"),
        (is_paused, "notice", "waiting for approval"),
        (left_behind, "notice", f"{count(left_behind, 'device')} left behind"),
        (states["blocked"], "notice", f"{count(states['blocked'], 'pod')} blocked"),
        (switches["blocked"], "notice", f"{switch_count(switches['blocked'])} blocked"),
        (command("recover") in status.next, "urgent", "the database was restored"),
    ]
    found = [(level, what) for is_so, level, what in troubles if is_so]
    return min(found, key=lambda each: each[0] != "urgent", default=None)


def next_commands(status: Status) -> list[str]:
    """Return the commands to choose from, without the one that writes this very report."""
    return [each for each in status.next if not each.startswith(command("report", status.id))]
