"""Judges every device against its baseline and targets, for the fleet's status and the metrics."""

from collections import defaultdict
from typing import Any

from sqlalchemy import UnaryExpression, select
from sqlalchemy.orm import Session

from rollout.db.tables import IN_USE, DeviceRow, PodRow
from rollout.inventory.drift import Comparer
from rollout.inventory.survey import Survey
from rollout.inventory.switch_records import add_switch_drift
from rollout.inventory.switches import switch_rows
from rollout.model.device import EMPTY_SLOT
from rollout.model.documents.fleet import DeviceCounts
from rollout.model.documents.inventory import DeviceRead, Drift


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
        self._session = session
        self.switches = {row.name: row for row in switch_rows(session)}
        nothing = Drift(unexplained_changes=[], unknown={}, replaced=[])
        self.switch_drift = add_switch_drift(session, nothing, self.switches)
        self.off_baseline.update(each.device for each in self.switch_drift.off_baseline)
        self.off_target.update(each.device for each in self.switch_drift.off_target)
        unknown = self.switch_drift.unknown
        self.switches_unknown = [name for name in unknown if self.switches[name].excluded is None]

    def counts(self, fabric: str | None = None) -> DeviceCounts:
        """Count the devices of one fabric, or of all."""
        pods = (pod for pod in self.survey.pods if fabric in (None, pod.row.fabric))
        lists = (each for pod in pods for each in (pod.unread, *(a.devices for a in pod.read)))
        devices = [device for each in lists for device in each if device.excluded != EMPTY_SLOT]
        names = {device.name for device in devices}
        read = {device.name for device in devices if device.excluded is None}
        read -= self.survey.unknown.keys()
        oldest = self._first_read(read, fabric, DeviceRow.scanned_at.asc())
        newest = self._first_read(read, fabric, DeviceRow.scanned_at.desc())
        names.update(name for name, row in self.switches.items() if fabric in (None, row.fabric))
        return DeviceCounts(
            total=len(names),
            off_target=len(names & self.off_target),
            off_baseline=len(names & self.off_baseline),
            unknown=len(names & {*self.survey.unknown, *self.switch_drift.unknown}),
            oldest_read=oldest,
            newest_read_at=newest.at if newest else None,
        )

    def _first_read(
        self, names: set[str], fabric: str | None, order: UnaryExpression[Any]
    ) -> DeviceRead | None:
        """Return the first of these devices to come in an order, without loading every time."""
        query = select(DeviceRow.name, DeviceRow.scanned_at).order_by(order, DeviceRow.name)
        query = query.where(IN_USE, DeviceRow.scanned_at.is_not(None))
        if fabric is not None:
            query = query.join(PodRow).where(PodRow.fabric == fabric)
        with self._session.connection().execute(query) as rows:
            return next((DeviceRead(device=n, at=at) for n, at in rows if at and n in names), None)
