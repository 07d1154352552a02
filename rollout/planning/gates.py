"""The failure gate and the P90 budget: what the pods so far say about going on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rollout.model.policy import Policy
from rollout.model.states import IN_FLIGHT, ON_BUNDLE, PodStep
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.planning.state import PodView

# A sequential test of "30% of pods are late" against "10% are": each late pod multiplies the odds
# by 0.3/0.1 and each punctual one by 0.7/0.9. Stopping at 20 keeps false alarms under 5% however
# often we look, where testing the running P90 would halt half of all healthy rollouts.
_LATE, _PUNCTUAL, _ALARM = math.log(3), math.log(7 / 9), math.log(20)


def nearest_rank(values: Sequence[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def budget_alarm(judged: int, late: int, planned: int) -> bool:
    return late * _LATE + (judged - late) * _PUNCTUAL >= _ALARM or late * 10 > planned


def is_late(pod: PodView, budget: float, now: float) -> bool:
    if pod.step is PodStep.QUARANTINED:
        return True
    if pod.out_at is None or pod.step is PodStep.BLOCKED:
        return False
    return (now if pod.back_at is None else pod.back_at) - pod.out_at > budget


@dataclass
class Evidence:
    """The results that no operator has accepted yet."""

    planned: int
    finished: list[PodView]  # went out, and have a final result
    late: list[PodView]
    punctual: list[PodView]
    alarm: str | None

    @classmethod
    def of(cls, pods: list[PodView], budget: float, now: float) -> "Evidence":
        evidence = cls(len(pods), [], [], [], None)
        for pod in pods:
            evidence.alarm = evidence.alarm or pod.alarm
            if pod.out_at is None or pod.accepted:
                continue
            if pod.step not in IN_FLIGHT:
                evidence.finished.append(pod)
            if pod.lateness_accepted:
                continue
            if is_late(pod, budget, now):
                evidence.late.append(pod)
            elif pod.step in ON_BUNDLE:
                evidence.punctual.append(pod)
        return evidence

    @property
    def judged(self) -> int:
        return len(self.late) + len(self.punctual)

    def failure(self, policy: Policy) -> str | None:
        """Checked after every pod."""
        if self.alarm:
            return self.alarm
        quarantined = [pod for pod in self.finished if pod.step is PodStep.QUARANTINED]
        names = some([pod.name for pod in quarantined])
        if any(pod.wave == 1 for pod in quarantined):
            return f"a pod of the first wave was quarantined: {names}"
        allowed = policy.limits.failed_pods.of(len(self.finished))
        if len(quarantined) > allowed:
            return (
                f"{len(quarantined)} of {count(len(self.finished), 'pod')} attempted were "
                f"quarantined, and limits.failed_pods allows {allowed}: {names}"
            )
        attempted = sum(pod.attempted_devices for pod in self.finished)
        failed = sum(pod.failed_devices for pod in self.finished)
        allowed = policy.limits.failed_devices.of(attempted)
        if failed > allowed:
            return (
                f"{failed} of {count(attempted, 'device')} attempted failed, "
                f"and limits.failed_devices allows {allowed}"
            )
        return None

    def early_breach(self, policy: Policy) -> str | None:
        """Checked whenever a pod finishes or becomes late."""
        if self.late and budget_alarm(self.judged, len(self.late), self.planned):
            return self._breach(policy)
        return None

    def p90_breach(self, policy: Policy) -> str | None:
        """Checked at each wave's gate: the nearest-rank P90 is late once a tenth of pods are."""
        return self._breach(policy) if len(self.late) * 10 > self.judged else None

    def _breach(self, policy: Policy) -> str:
        return (
            f"the P90 budget of {format_duration(policy.budget.p90)} is breached: "
            f"{len(self.late)} of {count(self.judged, 'pod')} late or quarantined "
            f"({some([pod.name for pod in self.late])})"
        )

    def summary(self) -> str:
        failed = sum(pod.failed_devices for pod in self.finished)
        return (
            f"{count(self.judged, 'pod')} judged, {len(self.late)} late, "
            f"{count(failed, 'device')} failed"
        )
