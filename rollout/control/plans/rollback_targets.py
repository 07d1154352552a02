"""Work out what each pod would be rolled back to, and whether it can be."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import BaselineChangeRow, BundleRow, PodRow
from rollout.files.images import ImageStore
from rollout.inventory.bans import ban_on
from rollout.inventory.bundles import catalogue
from rollout.inventory.devices import devices_of
from rollout.inventory.missing_images import Needs
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.security_versions import security_versions
from rollout.inventory.switches import switch_rows
from rollout.model.device import Device
from rollout.model.ethernet import is_version_of, switch_image
from rollout.model.plan import RollbackTargets
from rollout.model.platform import Kind, Platform
from rollout.model.release import Catalogue
from rollout.model.states import BundleStatus
from rollout.model.text import some
from rollout.model.upgrade_path import UpgradePath

Layers = tuple[str, ...]


def goal_as_of_now(pod: PodRow, goal: list[str], undone: str, known: Catalogue) -> list[str]:
    """Return a pod's rollback goal, updated for any firmware that it has received since.

    A rollback may wait for days, and must not undo what its pod is given in the meantime.
    """
    if undone not in pod.layers and not pod.quarantined_by:
        return pod.layers or goal
    later = pod.layers[pod.layers.index(undone) + 1 :] if undone in pod.layers else []
    return list(dict.fromkeys(goal + [name for name in later if known.bundles[name].is_fix]))


class Goals:
    """This finds the layers that each pod would be rolled back to.

    The target is the bundle named by `to`, or else by the bundle's `rollback_to`, or else what the
    pod ran before.
    """

    def __init__(
        self, session: Session, bundle: str, to: str | None = None, store: ImageStore | None = None
    ) -> None:
        self._session = session
        self._bundle = bundle
        self._known = catalogue(session, store)
        self._to = to or self._known.bundles[bundle].rollback_to
        self._platforms = stored_platforms(session)
        banned = select(BundleRow.name).filter_by(status=BundleStatus.BANNED)
        self._banned = {bundle, *session.scalars(banned)}
        self._pods = {pod.name: pod for pod in session.execute(_PODS)}
        self.ban: str | None = None  # that stands in the way
        self.below_floor = False  # a device's security floor does
        self.of: dict[str, list[str]] = {}
        self.of_switches: dict[str, str] = {}
        self.obstacles: dict[str, list[str]] = {}  # pods and switches with no goal, by reason

    def match_by_scan(
        self, needs: Needs, members: Mapping[str, Sequence[Device]]
    ) -> dict[str, list[str]]:
        """Group pods with no baseline by the newest bundle that their last scan matches."""
        bundles = self._known.bundles
        releases = {
            name: self._known.release([name])
            for name in reversed(bundles)
            if name not in self._banned and not bundles[name].is_fix
        }
        matches: dict[str, list[str]] = {}
        for name, devices in members.items() if releases and not self._to else ():
            pod = self._pods[name]
            scanned = [device for device in devices if needs.is_scanned(device)]
            for bundle, release in releases.items() if scanned and not pod.baseline else ():
                is_for_it = any(pod.platform in each.platforms for each in release.bundles)
                if is_for_it and not needs.of_pod(release, self._platforms[pod.platform], scanned):
                    matches.setdefault(bundle, []).append(name)
                    break
        return matches

    def find(self, pods: Iterable[str], by_scan: Mapping[str, list[str]]) -> "Goals":
        """Put each pod's goal in `of`, or the reason that it has none in `obstacles`."""
        known = self._known.bundles  # one may have been removed since the plan was made
        scanned_as = {pod: to for to, names in by_scan.items() if to in known for pod in names}
        judged: dict[object, list[str] | str] = {}
        for name in pods:
            platform, earlier = self._pods[name].platform, self._earlier(name)
            key = (platform, earlier, self._to or scanned_as.get(name))
            if key not in judged:
                judged[key] = self._goal(self._platforms[platform], earlier, key[2])
            if isinstance(goal := judged[key], str):
                self.obstacles.setdefault(goal, []).append(name)
            else:
                self.of[name] = goal
        if security_versions(self._session):
            self._drop_those_below_a_floor()
        return self

    def find_switches(self, previous: Mapping[str, str | None]) -> None:
        """Find the bundle that each Ethernet switch would go back to, given its earlier version."""
        usable = [name for name in reversed(self._known.bundles) if name not in self._banned]

        @cache
        def goal(platform: str, version: str | None) -> str | None:
            for name in [self._to] * (self._to in usable) + usable:
                image = switch_image(self._known.release([name]), platform) if name else None
                if image and (name == self._to or is_version_of(image, version)):
                    return name
            return None

        for row in switch_rows(self._session, previous):
            if bundle := goal(row.platform, previous[row.name]):
                self.of_switches[row.name] = bundle
            else:
                self.obstacles.setdefault("no earlier bundle is known", []).append(row.name)

    def _drop_those_below_a_floor(self) -> None:
        """Move the pods with a device that would refuse its goal from `of` to `obstacles`."""
        needs, undone = Needs(self._session), self._known.release([self._bundle])
        needs.known.banned = self._banned  # a fix that is undone is not kept
        judged: dict[UpgradePath, str | None] = {}
        for device in devices_of(self._session, list(self.of)):
            has_floors = device.discovery and device.discovery.floors
            if has_floors and device.excluded is None and device.pod in self.of:
                platform = self._platforms[self._pods[device.pod].platform]
                path = needs.path(self._known.release(self.of[device.pod]), platform, device)
                if path not in judged:
                    images = undone.images_for(platform, device.kind, device.hardware)
                    written = (n for n in path.start.versions if any(i.covers(n) for i in images))
                    floor = path.below_floor(written)
                    judged[path] = floor and f"on devices such as {device.name}, {floor}"
                if why := judged[path]:
                    self.obstacles.setdefault(why, []).append(device.pod)
                    self.below_floor = True
                    del self.of[device.pod]

    @property
    def why_not(self) -> str | None:
        """Return why some pods can't be rolled back, or None if all can."""
        reasons = [f"for {some(pods, 2)}, {why}" for why, pods in self.obstacles.items()]
        return some(reasons, 2) or None

    def summary(self, by_scan: dict[str, list[str]]) -> RollbackTargets:
        to = sorted({self._known.main_bundle(layers) for layers in self.of.values()})
        to = sorted({*to, *self.of_switches.values()})
        return RollbackTargets(
            possible=not self.obstacles,
            to=to,
            reason=self.why_not,
            below_floor=self.below_floor,
            by_scan=by_scan,
        )

    def _earlier(self, pod: str) -> Layers:
        """Return the layers that the pod ran before the bundle, plus any fix received since."""
        now = self._pods[pod].layers
        if self._bundle not in now:
            return tuple(now)
        history = select(BaselineChangeRow.layers).filter_by(pod=pod)
        past = self._session.scalars(history.order_by(BaselineChangeRow.id.desc())).all()
        then = next((layers for layers in past if self._bundle not in layers), [])
        fixes = [n for n in now if self._known.bundles[n].is_fix and n != self._bundle]
        return tuple(dict.fromkeys(then + fixes))

    def _goal(self, platform: Platform, earlier: Layers, to: str | None) -> list[str] | str:
        """Return the layers to roll back to, or a string that says why there are none."""
        layers = list(earlier)
        if to:
            layers = self._known.layers_after(
                to, [n for n in layers if n not in self._banned], platform
            )
        release, undone = self._known.release(layers), self._known.release([self._bundle])
        if all(bundle.is_fix for bundle in release.bundles):
            return "no earlier bundle is known"
        if banned := [name for name in layers if name in self._banned]:
            self.ban = ban_on(self._session, banned[:1])
            return self.ban or f"the earlier bundle, {banned[0]}, is the one to undo"
        for kind in Kind:
            has = {image.target for image in release.images_for(platform, kind)}
            if lacking := {image.target for image in undone.images_for(platform, kind)} - has:
                return f"{self._known.main_bundle(layers)} has no {kind} image for {min(lacking)}"
        return layers


_PODS = select(PodRow.name, PodRow.platform, PodRow.baseline, PodRow.layers)
