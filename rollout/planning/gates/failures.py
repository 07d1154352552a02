"""Checks the pods' results so far against the failure limits and the P90 budget."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollout.model.policy import Policy
from rollout.model.states import IN_FLIGHT, ON_BUNDLE, Cause, PodStep
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.planning.state import PodView

# A sequential test of "30% of pods are late" against "10% are": each late pod multiplies the odds
# by 0.3/0.1 and each one on time by 0.7/0.9. Stopping at 20 keeps false alarms under 5% however
# often we look, where testing the running P90 would halt half of all healthy rollouts.
_LATE, _ON_TIME, _ALARM = math.log(3), math.log(7 / 9), math.log(20)
# Seconds of a pod's time that a drain and our own steps take on a healthy site. A pod is the
# firmware's to answer for if its devices' time and this would have made it late.
_USUAL_OVERHEAD = 180.0


class Breach(NamedTuple):
    """Says why the budget is breached, and whether the firmware's own time would have done it."""

    reason: str
    blames_bundle: bool


def nearest_rank(values: Sequence[float], percent: int) -> float:
    """Return a percentile of `values`, without interpolating."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def budget_alarm(judged: int, late: int, planned: int) -> bool:
    """Return whether so many pods are late that the rollout should stop admitting more."""
    return late * _LATE + (judged - late) * _ON_TIME >= _ALARM or late * 10 > planned


def is_late(pod: PodView, budget: float, now: float) -> bool:
    """Return whether a pod is quarantined, or has been out for longer than the budget."""
    if pod.step is PodStep.QUARANTINED:
        return True
    if pod.out_at is None or pod.step is PodStep.BLOCKED:
        return False
    return (now if pod.back_at is None else pod.back_at) - pod.out_at > budget


class Evidence:
    """Keeps running totals of the pod results that no operator has accepted yet."""

    def __init__(self, planned: int, budget: float) -> None:
        self._planned = planned
        self._budget = budget
        self._alarms: dict[str, str] = {}
        self._lockouts: dict[str, str] = {}
        self._devices: dict[str, tuple[int, int]] = {}  # of the pods with a final result
        self._attempted = self._failed = 0
        self._quarantined: dict[str, int] = {}  # by the firmware, with their waves
        self._lost_to_the_site: set[str] = set()
        self._site_failures: dict[str, int] = {}
        self._not_the_firmware: set[str] = set()  # if these are late, that has another cause
        self._late: set[str] = set()
        self._on_time: set[str] = set()
        self._on_the_clock: dict[str, float] = {}  # with when they become late

    def record(self, pod: PodView) -> None:
        """Count a pod's current result, replacing its previous one."""
        name = pod.name
        if pod.alarm:
            self._alarms[name] = pod.alarm
        elif self._alarms:
            self._alarms.pop(name, None)
        if pod.lockout:
            self._lockouts[name] = pod.lockout
        elif self._lockouts:
            self._lockouts.pop(name, None)
        if pod.out_at is None:
            return
        self._forget(name)
        if pod.accepted:
            return
        if pod.step not in IN_FLIGHT:
            self._devices[name] = (pod.attempted_devices, pod.failed_devices)
            self._attempted += pod.attempted_devices
            self._failed += pod.failed_devices
            if pod.site_failures:
                self._site_failures[name] = pod.site_failures
        if pod.step is PodStep.QUARANTINED and pod.cause is Cause.FIRMWARE:
            self._quarantined[name] = pod.wave
        elif pod.step is PodStep.QUARANTINED and pod.cause is Cause.SITE:
            self._lost_to_the_site.add(name)
        if name not in self._quarantined and not self._is_firmware_slow(pod):
            self._not_the_firmware.add(name)
        if pod.lateness_accepted:
            return
        if pod.back_at is None and pod.step in IN_FLIGHT:
            self._on_the_clock[name] = pod.out_at + self._budget
        elif is_late(pod, self._budget, pod.back_at or 0.0):
            self._late.add(name)
        elif pod.step in ON_BUNDLE:
            self._on_time.add(name)

    def _is_firmware_slow(self, pod: PodView) -> bool:
        if pod.step is PodStep.QUARANTINED:
            return False
        took = pod.firmware_seconds
        return took is None or (took > 0 and took + _USUAL_OVERHEAD > self._budget)

    def _forget(self, name: str) -> None:
        attempted, failed = self._devices.pop(name, (0, 0))
        self._attempted -= attempted
        self._failed -= failed
        self._quarantined.pop(name, None)
        self._on_the_clock.pop(name, None)
        self._lost_to_the_site.discard(name)
        self._site_failures.pop(name, None)
        self._not_the_firmware.discard(name)
        self._late.discard(name)
        self._on_time.discard(name)

    def late(self, now: float) -> list[str]:
        return sorted([*self._late, *(n for n, at in self._on_the_clock.items() if now > at)])

    def next_late_at(self, now: float) -> float | None:
        """Return when the next pod that is still out will become late."""
        return min((at for at in self._on_the_clock.values() if now <= at), default=None)

    def lockout(self) -> str | None:
        """Return why devices refuse our login, if any pod has reported that."""
        return self._lockouts[min(self._lockouts)] if self._lockouts else None

    def lost_to_the_site(self, policy: Policy) -> str | None:
        """Return why failures that say nothing of the bundle stop the rollout, or None."""
        failed = sum(self._site_failures.values())
        if self._lost_to_the_site:
            what = f"{some(sorted(self._lost_to_the_site))} was quarantined"
        elif failed and failed > policy.limits.failed_devices.of(self._attempted + failed):
            what = f"{count(failed, 'device')} of {some(sorted(self._site_failures))} failed"
        else:
            return None
        return f"{what} for a cause that may be the site's, so the bundle is not banned"

    def failure(self, policy: Policy, canary_wave: int = 1) -> str | None:
        """Return why the failure gate fails, or None. It is checked after every pod."""
        if self._alarms:
            return self._alarms[min(self._alarms)]
        if quarantined := len(self._quarantined):
            names = some(sorted(self._quarantined))
            if min(self._quarantined.values()) <= canary_wave:
                return f"a pod of the first wave was quarantined: {names}"
            allowed = policy.limits.failed_pods.of(len(self._devices))
            if quarantined > allowed:
                return (
                    f"{quarantined} of {count(len(self._devices), 'pod')} attempted were "
                    f"quarantined, and limits.failed_pods allows {allowed}: {names}"
                )
        allowed = policy.limits.failed_devices.of(self._attempted)
        if self._failed > allowed:
            return (
                f"{self._failed} of {count(self._attempted, 'device')} attempted failed, "
                f"and limits.failed_devices allows {allowed}"
            )
        return None

    def can_spare(self, devices: int, policy: Policy) -> bool:
        """Return whether this many more devices could fail within `limits.failed_devices`."""
        failed = self._failed + sum(self._site_failures.values())
        return failed + devices <= policy.limits.failed_devices.of(self._attempted)

    def early_breach(self, now: float) -> Breach | None:
        """Return the breach of the budget in mid-wave, if there is one.

        It is checked whenever a pod finishes or becomes late.
        """
        return self._breach(now, lambda judged, late: budget_alarm(judged, late, self._planned))

    def p90_breach(self, now: float) -> Breach | None:
        """Return the breach of the budget at a wave's gate, if there is one.

        The nearest-rank P90 is over budget once more than a tenth of the pods are late.
        """
        return self._breach(now, lambda judged, late: late * 10 > judged)

    def _breach(self, now: float, is_too_many: Callable[[int, int], bool]) -> Breach | None:
        late = self.late(now)
        judged = len(late) + len(self._on_time)
        if not (late and is_too_many(judged, len(late))):
            return None
        reason = (
            f"the P90 budget of {format_duration(self._budget)} is breached: {len(late)} of "
            f"{count(judged, 'pod')} late or quarantined ({some(late)})"
        )
        slow = len(set(late) - self._not_the_firmware)
        return Breach(reason, blames_bundle=slow > 0 and is_too_many(judged, slow))

    def summary(self, now: float) -> str:
        late = len(self.late(now))
        return (
            f"{count(late + len(self._on_time), 'pod')} judged, {late} late, "
            f"{count(self._failed, 'device')} failed"
        )
