"""Applies the limits that lift with time: windows, the power ramp and upload bandwidth."""

from datetime import UTC, datetime

from rollout.model.policy import Policy
from rollout.model.values import format_duration
from rollout.planning.actions import Action, BookUploads, RecordPowerChange
from rollout.planning.state import FleetState, PodView, PowerChange

# Seconds of queued uploads. It is enough to keep a fabric busy between decisions, and adds little
# to the time of a pod that is already out.
_UPLOAD_BACKLOG = 60.0
_ROUNDING = 1e-9  # so that float error doesn't refuse a load exactly at the limit


def power_change_ends(change: PowerChange, limit: float) -> float:
    """Return when a power change stops counting against the ramp.

    That is after one minute, or proportionally longer for a change over the limit, since a replica
    can't be stopped in parts.
    """
    return change.at + 60 * max(change.megawatts / limit, 1)


class Pacing:
    """Checks and spends the rate limits during one decision.

    `window`, `ramp` and `uploads` each return why work can't start now, or None if it can.
    """

    def __init__(
        self, state: FleetState, policy: Policy, now: float, actions: list[Action]
    ) -> None:
        self._state = state
        self._policy, self._limits = policy, policy.limits
        self._now = now
        self._actions = actions
        self._power_changes: list[PowerChange] = []  # this decision's
        self._ramp_is_taken: set[str] = set()
        self._booked: dict[str, float] = {}
        self.frees_at: float | None = None  # the first time at which something may start

    def _until(self, time: float) -> None:
        self.frees_at = min(time, self.frees_at or time)

    def ever_fits(self, seconds: float) -> bool:
        """Return whether any window is long enough for work that takes this long."""
        return self.delay(seconds, 0.0) is not None

    def delay(self, seconds: float, ready_in: float) -> float | None:
        """Return how long work that is ready in `ready_in` waits for a window. None is for ever."""
        ready = self._state.began + self._now + ready_in
        start = self._policy.next_start(ready, seconds)
        return None if start is None else start - ready

    def look_again_in(self, seconds: float) -> None:
        self._until(self._now + seconds)

    def window(self, seconds: float) -> str | None:
        now = self._state.began + self._now
        start = self._policy.next_start(now, seconds)
        if start is None:
            needs = format_duration(-(-seconds // 60) * 60)
            return f"no window is as long as the {needs} that it needs. Lengthen `windows`"
        if start <= now:
            return None
        self._until(start - self._state.began + 0.001)
        opens = datetime.fromtimestamp(start, UTC)
        return f"waits for a window that it fits in, at {opens:%a %H:%M} UTC (windows)"

    def ramp(self, fabric: str, megawatts: float) -> str | None:
        """Return why this load can't be switched now, or None.

        Once one change waits for a fabric's ramp, all later ones in this decision wait too, so they
        can't starve it.
        """
        limit = self._limits.power_mw_per_minute
        if limit is None:
            return None
        if fabric not in self._ramp_is_taken:
            recent = [
                change
                for change in self._state.power_changes + self._power_changes
                if change.fabric == fabric and power_change_ends(change, limit) > self._now
            ]
            if not recent or sum(s.megawatts for s in recent) + megawatts <= limit + _ROUNDING:
                return None
            self._ramp_is_taken.add(fabric)
            self._until(min(power_change_ends(change, limit) for change in recent))
        return f"waits for its fabric's power ramp (limits.power_mw_per_minute is {limit:g})"

    def record_power_change(self, fabric: str, megawatts: float, for_real: bool = True) -> None:
        """Count a change in load against the ramp.

        Without `for_real`, it only keeps a place in this decision for a move whose holds don't show
        yet.
        """
        if self._limits.power_mw_per_minute is not None:
            self._power_changes.append(PowerChange(fabric, self._now, megawatts))
            if for_real:
                self._actions.append(RecordPowerChange(fabric, megawatts))

    def uploads(self, fabric: str) -> str | None:
        gbps = self._limits.upload_gbps
        if gbps is None or self.upload_queue(fabric) <= _UPLOAD_BACKLOG:
            return None
        self._until(self._now + self.upload_queue(fabric) - _UPLOAD_BACKLOG / 2)
        return f"waits for its fabric's other uploads (limits.upload_gbps is {gbps:g})"

    def upload_queue(self, fabric: str) -> float:
        until = self._booked.get(fabric, self._state.uploads_until.get(fabric, 0.0))
        return max(until - self._now, 0.0)

    def upload_time(self, pod: PodView, pods: int) -> float:
        """Return how long the uploads of `pods` pods like this one would take, if queued now."""
        if self._limits.upload_gbps is None:
            return 0.0
        size = self._state.times[pod.pool[1]].out_bytes
        return self.upload_queue(pod.pool[0]) + self._limits.upload_seconds(size * pods)

    def book_uploads(self, pod: PodView, staging: bool) -> None:
        if self._limits.upload_gbps is None:
            return
        fabric, times = pod.pool[0], self._state.times[pod.pool[1]]
        seconds = self._limits.upload_seconds(times.staging_bytes if staging else times.out_bytes)
        self._booked[fabric] = self._now + self.upload_queue(fabric) + seconds
        self._actions.append(BookUploads(fabric, self._booked[fabric]))
