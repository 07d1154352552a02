"""The limits that time alone lifts: windows, the power ramp and upload bandwidth.

Each question is answered with why something can't start now, or with None.
"""

from datetime import UTC, datetime

from rollout.model.policy import Policy
from rollout.model.values import format_duration
from rollout.model.windows import next_start
from rollout.planning.actions import Action, BookUploads, RecordPowerChange
from rollout.planning.state import FleetState, PodView, PowerChange

# Enough to keep a fabric's uploads busy between decisions, and little for a pod on the clock to
# queue behind.
_UPLOAD_BACKLOG = 60.0
_ROUNDING = 1e-9


def swing_ends(swing: PowerChange, limit: float) -> float:
    """A replica can't be stopped by halves, so one over the limit takes up several minutes."""
    return swing.at + 60 * max(swing.megawatts / limit, 1)


class Pacing:
    def __init__(
        self, state: FleetState, policy: Policy, now: float, actions: list[Action]
    ) -> None:
        self._state = state
        self._windows, self._limits = policy.windows, policy.limits
        self._now = now
        self._actions = actions
        self._swings: list[PowerChange] = []  # this decision's
        self._ramp_is_taken: set[str] = set()
        self._booked: dict[str, float] = {}
        self.frees_at: float | None = None  # the first time at which something may start

    def _until(self, time: float) -> None:
        self.frees_at = min(time, self.frees_at or time)

    def ever_fits(self, seconds: float) -> bool:
        return self.delay(seconds, 0.0) is not None

    def delay(self, seconds: float, ready_in: float) -> float | None:
        """How long work that is ready then would wait for a window. None: for ever."""
        ready = self._state.began + self._now + ready_in
        start = next_start(self._windows, ready, seconds) if self._windows else ready
        return None if start is None else start - ready

    def look_again_in(self, seconds: float) -> None:
        self._until(self._now + seconds)

    def window(self, seconds: float) -> str | None:
        if not self._windows:
            return None
        now = self._state.began + self._now
        start = next_start(self._windows, now, seconds)
        if start is None:
            needs = format_duration(-(-seconds // 60) * 60)
            return f"no window is as long as the {needs} that it needs. Lengthen `windows`"
        if start <= now:
            return None
        self._until(start - self._state.began + 0.001)
        opens = datetime.fromtimestamp(start, UTC)
        return f"waits for a window that it fits in, at {opens:%a %H:%M} UTC (windows)"

    def ramp(self, fabric: str, megawatts: float) -> str | None:
        """Once something waits for the ramp, what has less claim to it waits too."""
        limit = self._limits.power_mw_per_minute
        if limit is None:
            return None
        if fabric not in self._ramp_is_taken:
            recent = [
                swing
                for swing in self._state.swings + self._swings
                if swing.fabric == fabric and swing_ends(swing, limit) > self._now
            ]
            if not recent or sum(s.megawatts for s in recent) + megawatts <= limit + _ROUNDING:
                return None
            self._ramp_is_taken.add(fabric)
            self._until(min(swing_ends(swing, limit) for swing in recent))
        return f"waits for its fabric's power ramp (limits.power_mw_per_minute is {limit:g})"

    def swing(self, fabric: str, megawatts: float, for_real: bool = True) -> None:
        """One that is not `for_real` only keeps its place until its holds show."""
        if self._limits.power_mw_per_minute is not None:
            self._swings.append(PowerChange(fabric, self._now, megawatts))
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
        """How long until the last upload of this many like it, if they went out now."""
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
