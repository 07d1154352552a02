"""Checking a run's events against the rules. It shares no logic with `decide`, on purpose."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from rollout.model.events import Event
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.text import some
from rollout.model.values import CountOrShare
from rollout.model.windows import DAYS, Window

Pool = tuple[str, str]
ReplicaId = tuple[str, str]

# An event is timed a little after the moment that its decision looked at.
_LEEWAY = 60.0


@dataclass(frozen=True)
class Ground:
    """What was fixed before the run."""

    policy: Policy
    platforms: dict[str, Platform]
    pools: dict[str, Pool]  # by pod, for the whole fleet
    waves: dict[str, int]
    reserves: dict[Pool, int]
    began: float = 0.0
    in_place: bool = False
    p90: dict[str, float] = field(default_factory=dict)  # forecast, by platform
    device_of: dict[str, str] = field(default_factory=dict)  # by node


@dataclass(frozen=True)
class Breach:
    t: float
    rule: str  # its number, or the setting
    subject: str
    what: str


def audit(events: Iterable[Event], ground: Ground) -> list[Breach]:
    auditor = _Auditor(ground)
    for event in events:
        auditor.now = event["t"]
        if check := getattr(auditor, f"on_{event['event']}", None):
            check(event)
    return auditor.breaches


def _id(event: Event) -> ReplicaId:
    return event["job"], event["replica"]


def _is_open(window: Window, instant: float) -> bool:
    local = datetime.fromtimestamp(instant, ZoneInfo(window.timezone))
    if local.fold and _is_open(window, instant - local.minute * 60 - 60):
        return True  # it opened in the hour that the clocks then repeated
    since_opening = (local.hour * 60 + local.minute - window.opens) % 1440
    opened = local - timedelta(minutes=since_opening)
    length = (window.closes - window.opens) % 1440 or 1440
    return since_opening < length and DAYS[opened.weekday()] in window.days


class _Auditor:
    """It keeps its own account of the fleet, and has a method for each event that bears on it."""

    def __init__(self, ground: Ground) -> None:
        self.ground, self.policy = ground, ground.policy
        self.breaches: list[Breach] = []
        self.now = 0.0
        self.pods_out = ground.policy.limits.pods_out
        self.fleet_size = len(ground.pools)
        self.gates_passed = 0
        self.standing_still: str | None = None
        self.is_blind = self.is_halted = False

        self.replicas: dict[ReplicaId, Event] = {}
        self.on_pod: dict[str, set[ReplicaId]] = defaultdict(set)
        self.marked: dict[str, set[str]] = defaultdict(set)  # pods, by mark
        self.stops: dict[ReplicaId, Event] = {}  # until it runs again
        self.started: set[ReplicaId] = set()
        self.destinations: dict[ReplicaId, list[str]] = {}
        self.largest_to_stay_down = 0
        self.out: set[str] = set()
        self.preparing: set[str] = set()
        self.closed: set[str] = set()
        self.swings: dict[str, list[tuple[float, float]]] = defaultdict(list)

        self.patching: set[str] = set()
        self.drained: dict[str, tuple[float, float]] = {}  # from when, and until when
        self.ours_to_disturb: dict[str, set[str]] = {}  # devices, by pod
        self.not_ours: set[str] = set()
        self.stay_off: dict[str, str] = {}  # devices, with why
        self.unverified: set[str] = set()

    def broke(self, rule: int | str, subject: str, what: str) -> None:
        self.breaches.append(Breach(self.now, str(rule), subject, what))

    def size(self, limit: CountOrShare, at_least: int = 0) -> int:
        if not limit.is_share:
            return int(limit.value)
        return max(math.ceil(limit.value * self.fleet_size), at_least)

    def is_sound(self, pod: str) -> bool:
        unsound = (self.out, self.marked["unusable"], self.marked["quarantined"])
        return not any(pod in pods for pods in unsound)

    def on_fleet_seen(self, event: Event) -> None:
        self.fleet_size = event["pods"]

    def stayed(self, seen: Event, until: float) -> None:
        """A replica is known to have been on its pods from when it was seen there."""
        for pod in seen["pods"]:
            drained, back = self.drained.get(pod, (math.inf, math.inf))
            if until > drained and seen["t"] < back:
                self.broke(1, pod, f"{'/'.join(_id(seen))} was on it after it was called drained")
                del self.drained[pod]

    def on_replica_seen(self, event: Event) -> None:
        key, pods = _id(event), event["pods"]
        for seen in filter(None, (self.replicas.get(key), event)):
            self.stayed(seen, event["unchanged_at"])
        for pod in self.replicas[key]["pods"] if key in self.replicas else ():
            self.on_pod[pod].discard(key)
        self.replicas[key] = event
        for pod in pods:
            self.on_pod[pod].add(key)
        if event["state"] == "gone":
            del self.replicas[key]
        elif event["movable"] and (event["spare_replicas"] or self.policy.training.allow_pause):
            self.largest_to_stay_down = max(self.largest_to_stay_down, len(pods))

    def on_pod_seen(self, event: Event) -> None:
        for pods in self.marked.values():
            pods.discard(event["pod"])
        for mark in event["marks"]:
            self.marked[mark].add(event["pod"])

    def on_scheduler_unreadable(self, event: Event) -> None:
        self.is_blind = True

    def on_scheduler_read(self, event: Event) -> None:
        self.is_blind = False

    def on_paused(self, event: Event) -> None:
        self.standing_still = event["event"]

    on_aborted = on_paused

    def on_resumed(self, event: Event) -> None:
        self.standing_still = None
        self.pods_out = CountOrShare.parse(event.get("pods_out") or self.pods_out)

    on_approved = on_resumed

    def on_halted(self, event: Event) -> None:
        self.is_halted = True

    def on_halt_lifted(self, event: Event) -> None:
        self.is_halted = False

    def on_gate(self, event: Event) -> None:
        if event["verdict"] == "pass" or event.get("goes_on"):
            self.gates_passed = event["wave"]

    def admit(self, subject: str) -> None:
        if self.is_blind:
            self.broke(10, subject, "it was begun while the scheduler could not be read")
        if self.standing_still:
            self.broke(6, subject, f"it was begun after the rollout was {self.standing_still}")
        if not self.is_in_a_window(self.now):
            self.broke("windows", subject, "it was begun outside every window")

    def is_in_a_window(self, t: float) -> bool:
        moments = [self.ground.began + t + shift for shift in (0, -_LEEWAY, _LEEWAY)]
        windows = self.policy.windows
        return not windows or any(_is_open(w, moment) for w in windows for moment in moments)

    def swing(self, subject: str, fabric: str, megawatts: float, shares: bool = False) -> None:
        """Only what can't be split may pass the limit: a pod, a replica, or those that share."""
        limit = self.policy.limits.power_mw_per_minute
        if limit is None:
            return
        recent = [mw for t, mw in self.swings[fabric] if self.now - t < 59.8]
        is_alone = not recent or (shares and self.swings[fabric][-len(recent)][0] == self.now)
        self.swings[fabric].append((self.now, megawatts))
        if not is_alone and (total := sum(recent) + megawatts) > limit + 1e-4:
            self.broke("limits.power_mw_per_minute", subject, f"{total:.3g} MW in one minute")

    def on_pod_preparing(self, event: Event) -> None:
        pod = event["pod"]
        self.preparing.add(pod)
        if pod in self.marked["taken_elsewhere"]:
            self.broke(6, pod, "it was claimed while another rollout had it")
        if self.policy.stage_while_running and not self.ground.in_place:
            if self.ground.waves[pod] > 1 and not self.gates_passed:
                self.broke(6, pod, "it was staged before the first gate had passed")
            if len(self.preparing) > self.size(self.policy.limits.pods_staging):
                self.broke("limits.pods_staging", pod, f"{len(self.preparing)} pods at once")

    def on_pod_staged(self, event: Event) -> None:
        for pods in (self.preparing, self.closed, self.patching):
            pods.discard(event["pod"])

    on_pod_checked = on_pod_blocked = on_pod_upgraded = on_pod_degraded = on_pod_staged
    on_pod_reopened = on_pod_skipped = on_pod_staged

    def on_pod_closed(self, event: Event) -> None:
        self.closed.add(event["pod"])
        jobs: dict[str, set[str]] = defaultdict(set)
        for (job, _), replica in self.replicas.items():
            jobs[job].update(replica["pods"])
        largest = max(map(len, jobs.values()), default=0)
        if len(self.closed) > self.size(self.policy.limits.pods_closing, largest):
            self.broke("limits.pods_closing", event["pod"], f"{len(self.closed)} pods at once")

    def on_pod_reserved(self, event: Event) -> None:
        pod, pool = event["pod"], self.ground.pools[event["pod"]]

        def is_spare(name: str) -> bool:
            taken = name in self.marked["held"] or name in self.closed or self.on_pod[name]
            return self.is_sound(name) and not taken

        for_a_replica = any(pod in pods for pods in self.destinations.values())
        if is_spare(pod) and not for_a_replica:
            left = sum(p == pool and is_spare(name) for name, p in self.ground.pools.items()) - 1
            if left < (reserve := self.ground.reserves.get(pool, 0)):
                self.broke(4, pod, f"holding it left {left} spares of a reserve of {reserve}")
        self.marked["held"].add(pod)

    def on_pod_released(self, event: Event) -> None:
        pod = event["pod"]
        devices = {self.ground.device_of.get(node, node) for node in event.get("nodes", ())}
        if pod in self.out or (devices and pod in self.marked["quarantined"]):
            self.broke(7, pod, "its holds were lifted while it was not sound")
        if unsound := sorted(devices & self.unverified):
            self.broke(7, pod, f"the hold on {some(unsound)} was lifted before verification")

    def begin_work(self, pod: str) -> None:
        self.admit(pod)
        takes = self.ground.p90.get(self.ground.pools[pod][1], 0.0)
        if self.is_in_a_window(self.now) and not self.is_in_a_window(self.now + takes):
            self.broke("windows", pod, "it was forecast to overrun its window")
        if self.ground.waves[pod] > self.gates_passed + 1:
            self.broke(6, pod, f"it went before the gate of wave {self.ground.waves[pod] - 1}")
        if pod in self.marked["taken_elsewhere"] or pod in self.marked["out_elsewhere"]:
            self.broke(6, pod, "it was claimed while another rollout had it")

    def on_pod_patching(self, event: Event) -> None:
        self.begin_work(event["pod"])
        self.patching.add(event["pod"])
        if len(self.patching) > self.size(self.policy.limits.pods_staging):
            self.broke("limits.pods_staging", event["pod"], f"{len(self.patching)} pods at once")

    def on_pod_out(self, event: Event) -> None:
        pod = event["pod"]
        self.begin_work(pod)
        if staying := sorted(self.on_pod[pod] - self.stops.keys()):
            self.broke(1, pod, f"it went out under {'/'.join(staying[0])}")
        if pod not in self.marked["reserved"]:
            self.broke(1, pod, "it went out before the scheduler showed our holds")
        if not self.on_pod[pod]:
            fabric, platform = self.ground.pools[pod]
            self.swing(pod, fabric, self.ground.platforms[platform].kw / 1000)
        self.closed.discard(pod)
        self.out.add(pod)
        out = len(self.out | self.marked["quarantined"] | self.marked["out_elsewhere"])
        limit = self.size(self.pods_out, self.largest_to_stay_down + 1)
        if out > limit and pod not in self.marked["quarantined"]:
            self.broke(5, pod, f"{out} pods were out, and limits.pods_out allows {limit}")

    def on_pod_drained(self, event: Event) -> None:
        if event["pod"] in self.out:
            self.drained[event["pod"]] = (self.now, math.inf)
        self.ours_to_disturb[event["pod"]] = set(event["devices"])
        for device in event["devices"]:
            self.stay_off.pop(device, None)  # each is checked afresh
        self.not_ours = self.not_ours - set(event["devices"]) | set(event["held_by_others"])

    def on_device_found_off(self, event: Event) -> None:
        if not self.policy.power_on_if_found_off:
            self.stay_off[event["device"]] = "we had found it off"

    def on_device_failed(self, event: Event) -> None:
        self.stay_off[event["device"]] = event["reason"]

    def on_device_action(self, event: Event) -> None:
        device, does = event["device"], event["does"]
        if self.is_halted and not event["action"].startswith("on:"):
            self.broke("halt", device, f"{event['action']!r} was sent during a halt")
        if does == "check":
            return
        if does == "stage":
            if not self.policy.stage_while_running:
                self.broke(1, device, "it was staged, and the policy does not opt in")
        elif device in self.not_ours:
            self.broke(9 if does == "power_on" else 1, device, "someone else held it")
        elif device not in self.ours_to_disturb.get(event["pod"], ()):
            self.broke(1, device, f"{event['action']!r} was sent while it was not drained and held")
        elif does == "power_on" and device in self.stay_off:
            self.broke(9, device, f"it was powered on, though {self.stay_off[device]}")
        if does in ("power_on", "power_off"):
            self.unverified.add(device)

    def on_devices_verified(self, event: Event) -> None:
        self.unverified -= set(event["devices"])
        self.ours_to_disturb.get(event["pod"], set()).difference_update(event["devices"])

    def on_pod_back(self, event: Event) -> None:
        pod = event["pod"]
        self.out.discard(pod)
        self.marked["quarantined"].discard(pod)
        if pod in self.drained:
            self.drained[pod] = (self.drained[pod][0], min(self.drained[pod][1], self.now))
        platform = self.ground.platforms[self.ground.pools[pod][1]]
        if "trays" in event and (
            event["switches"] < platform.switch_trays
            or event["trays"] * 9 < platform.compute_trays * 8
        ):
            verified = f"{event['switches']} switches and {event['trays']} trays"
            self.broke(10, pod, f"it came back with only {verified} verified")

    def on_pod_quarantined(self, event: Event) -> None:
        self.out.discard(event["pod"])
        self.patching.discard(event["pod"])
        self.marked["quarantined"].add(event["pod"])

    def on_replica_stop(self, event: Event) -> None:
        key, name = _id(event), "/".join(_id(event))
        if event.get("inherited"):  # the rollout that stopped it answers for that
            self.stops[key], self.destinations[key] = event, event["promised"]
            return
        seen, may_pause = self.replicas[key], self.policy.training.allow_pause
        self.admit(name)
        self.swing(
            name, self.ground.pools[event["origin"][0]][0], event["megawatts"], seen["shares"]
        )
        self.stops[key] = event
        self.destinations[key] = event["promised"]
        if not seen["movable"]:
            self.broke(1, name, "it was stopped, and is not movable")
        down = [
            other
            for other, replica in self.replicas.items()
            if other[0] == key[0] and (other in self.stops or replica["state"] != "running")
        ]
        if len(down) > max(1, seen["spare_replicas"]) and not may_pause:
            self.broke(2, name, f"{len(down)} replicas of its job were down at once")
        ready = [
            pod
            for pod in set(event["promised"])
            if self.is_sound(pod) and pod in self.marked["reserved"]
            if seen["shares"] or self.on_pod[pod] <= {key}
        ]
        if len(ready) < len(seen["pods"]) and not (seen["spare_replicas"] or may_pause):
            self.broke(3, name, f"only {len(ready)} of its {len(seen['pods'])} pods stood ready")

    def on_replica_placed(self, event: Event) -> None:
        key, pods = _id(event), event["pods"]
        name, origin = "/".join(key), self.stops[key]["origin"]
        self.destinations[key] = pods
        pool = self.ground.pools[origin[0]]
        if len(set(pods)) != len(origin) or any(self.ground.pools[pod] != pool for pod in pods):
            self.broke(8, name, f"it was given {some(pods)} in place of {some(origin)}")
        if unsound := [pod for pod in pods if not self.is_sound(pod)]:
            self.broke(7, name, f"it was started on {some(unsound)}, which was not sound")
        self.swing(name, pool[0], self.stops[key]["megawatts"])

    def on_replica_start(self, event: Event) -> None:
        self.started.add(_id(event))

    def on_replica_running(self, event: Event) -> None:
        key = _id(event)
        if key not in self.started and self.replicas.get(key, {}).get("state") == "stopped":
            self.broke(8, "/".join(key), "it was left stopped")
        self.stops.pop(key, None)
        self.destinations.pop(key, None)
        self.started.discard(key)

    on_replica_gone = on_replica_running

    def on_replica_handed_over(self, event: Event) -> None:
        self.stops.pop(_id(event), None)

    def on_ended(self, event: Event) -> None:
        for seen in self.replicas.values():
            self.stayed(seen, self.now)
        for key in sorted(self.stops.keys() - self.started):
            self.broke(8, "/".join(key), "the rollout ended with it stopped")
