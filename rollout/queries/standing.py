"""Judges every device against its baseline and targets, for the fleet's status and the metrics."""

from collections import defaultdict

from sqlalchemy.orm import Session

from rollout.inventory.drift import Comparer
from rollout.inventory.survey import Survey, oldest_read
from rollout.model.device import EMPTY_SLOT
from rollout.model.documents.fleet import DeviceCounts


class Standing:
    """Names the devices that have drifted, without listing their components as `drift` does."""

    def __init__(self, session: Session) -> None:
        self.survey = Survey(session)
        compare = Comparer(session, self.survey)
        self.pinned = compare.pinned
        self.off_baseline: set[str] = set()
        self.off_target: set[str] = set()
        self.pods_off: dict[str, set[str]] = defaultdict(set)  # by the target's bundle
        for pod in self.survey.pods:
            for alike in pod.read:
                names = [device.name for device in alike.devices]
                if compare.off(compare.release(pod), pod, alike):
                    self.off_baseline.update(names)
                for bundle in compare.targets.get(pod.row.name, ()):
                    if compare.changes(bundle, pod, alike):
                        self.off_target.update(names)
                        self.pods_off[bundle].add(pod.row.name)
        self._read_at = self.survey.read_times()

    def counts(self, fabric: str | None = None) -> DeviceCounts:
        """Count the devices of one fabric, or of all."""
        pods = (pod for pod in self.survey.pods if fabric in (None, pod.row.fabric))
        lists = (each for pod in pods for each in (pod.unread, *(a.devices for a in pod.read)))
        devices = [device for each in lists for device in each if device.excluded != EMPTY_SLOT]
        names = {device.name for device in devices}
        scanned = (d.name for d in devices if d.excluded is None and d.name in self._read_at)
        times = {name: self._read_at[name] for name in scanned}
        return DeviceCounts(
            total=len(names),
            off_target=len(names & self.off_target),
            off_baseline=len(names & self.off_baseline),
            unknown=len(names & self.survey.unknown.keys()),
            oldest_read=oldest_read(times),
            newest_read_at=max(times.values(), default=None),
        )
