"""Checks a rollout's events against the safety rules.

It shares no logic with `decide`, so that one bug can't hide in both.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from zoneinfo import ZoneInfo

from rollout.model.events import RAISE_THE_REVISION, Event
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.text import some
from rollout.model.values import CountOrShare, format_duration
from rollout.model.windows import DAYS, Window
from rollout.planning.audit.switches import DRAIN_RULE, LEAF_RULE, PLANE_RULE, SwitchAuditor

Pool = tuple[str, str]
ReplicaId = tuple[str, str]

# An event is timed a little after its decision, so a window's edges get a minute's tolerance.
_LEEWAY = 60.0
_ROUNDING = 0.2  # of two events' times, to a tenth of a second each


class Rule(StrEnum):
    """Names the rules in docs/planner.md. Each value is the number that `--json` reports."""

    NO_WORK_UNDER_A_JOB = "1"
    REPLICAS_DOWN = "2"
    DESTINATION_FIRST = "3"
    SPARE_RESERVE = "4"
    PODS_OUT = "5"
    ONE_CLAIM = "6"
    OWN_HOLDS_ONLY = "7"
    ALWAYS_RESTART = "8"
    SAFE_POWER_ON = "9"
    UNKNOWN_BLOCKS = "10"
    LOOK_BEFORE_STOPPING = "11"
    FINISH_WHAT_WE_BEGAN = "12"
    BOUND_TO_ITS_PLAN = "13"
    ONLY_WHAT_WAS_SEEN = "14"
    LEAF_WITH_ITS_PODS = LEAF_RULE
    ONE_PLANE = PLANE_RULE
    DRAINED_UNTIL_VERIFIED = DRAIN_RULE

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ").replace("power on", "power-on")


@dataclass(frozen=True)
class AuditInput:
    """Holds the facts that were fixed before the rollout started."""

    policy: Policy
    platforms: dict[str, Platform]
    pools: dict[str, Pool]  # by pod, for the whole fleet
    waves: dict[str, int]
    reserves: dict[Pool, int]
    began: float = 0.0
    in_place: bool = False
    p90: dict[str, float] = field(default_factory=dict)  # forecast, by platform
    device_of: dict[str, str] = field(default_factory=dict)  # by node
    sharing_leaves: Mapping[str, Sequence[str]] = field(default_factory=dict)  # each pod's peers


@dataclass(frozen=True)
class RuleViolation:
    t: float
    rule: str  # the value of a `Rule`, or the name of a setting
    subject: str
    what: str


def audit(events: Iterable[Event], ground: AuditInput) -> list[RuleViolation]:
    """Replay a rollout's events, and return every violation of a rule or a limit."""
    auditor = _Auditor(ground)
    for event in events:
        auditor.now = event["t"]
        auditor.revision += event["event"] in RAISE_THE_REVISION
        if check := getattr(auditor, f"on_{event['event']}", None):
            check(event)
        if event["event"].startswith(("switch_", "plane_", "recovered")):
            auditor.check_switch(event)
    return auditor.violations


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
    """Rebuilds the fleet's state from events, and checks each event against that state.

    The method `on_NAME` handles the stored event NAME.
    """

    def __init__(self, ground: AuditInput) -> None:
        self.ground, self.policy = ground, ground.policy
        self.violations: list[RuleViolation] = []
        self.now = 0.0
        self.pods_out = ground.policy.limits.pods_out
        self.fleet_size = len(ground.pools)
        self.gates_passed = 0
        self.stopped_by: str | None = None
        self.scheduler_unreadable = self.is_halted = False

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
        self.power_changes: dict[str, list[tuple[float, float]]] = defaultdict(list)

        self.patching: set[str] = set()
        self.drained: dict[str, tuple[float, float]] = {}  # from when, and until when
        self.ours_to_disturb: dict[str, set[str]] = {}  # devices, by pod
        self.not_ours: set[str] = set()
        self.stay_off: dict[str, str] = {}  # devices, with why
        self.unverified: set[str] = set()

        # Rules 11 to 14 apply from the first `bound` event, which earlier versions didn't record.
        self.bound_to: str | None = None
        self.scheduler_in_use: str | None = None
        self.site_fault: str | None = None
        self.rechecked: set[str] = set()
        self.powered_off: set[str] = set()
        self.revision = 0

        self.told: dict[str, Event] = {}  # by job, while our notice stands
        self.switches = SwitchAuditor()

    def flag(self, rule: Rule | str, subject: str, what: str) -> None:
        self.violations.append(RuleViolation(self.now, str(rule), subject, what))

    def limit_of(self, limit: CountOrShare, at_least: int = 0) -> int:
        if not limit.is_share:
            return int(limit.value)
        return max(math.ceil(limit.value * self.fleet_size), at_least)

    def is_healthy(self, pod: str) -> bool:
        unhealthy = (self.out, self.marked["unusable"], self.marked["quarantined"])
        return not any(pod in pods for pods in unhealthy)

    def check_switch(self, event: Event) -> None:
        drained = {pod for pod in self.out if self.drained.get(pod, (0, 0))[1] == math.inf}
        for rule, what in self.switches.check(event, drained):
            self.flag(rule, event["switch"], what)
        if self.is_halted and event["event"] == "switch_action":
            self.flag("halt", event["switch"], f"{event['action']!r} was sent during a halt")

    def on_plane_out(self, event: Event) -> None:
        plane = f"plane {event['plane']} of {event['fabric']}"
        self.check_admission(plane)
        if event["wave"] > self.gates_passed + 1:
            self.flag(Rule.ONE_CLAIM, plane, f"it went before the gate of wave {event['wave'] - 1}")

    def on_fleet_seen(self, event: Event) -> None:
        self.fleet_size = event["pods"]

    def check_stay(self, seen: Event, until: float) -> None:
        """Check that no pod was declared drained while this replica was known to be on it."""
        for pod in seen["pods"]:
            drained, back = self.drained.get(pod, (math.inf, math.inf))
            if until > drained and seen["t"] < back:
                self.flag(
                    Rule.NO_WORK_UNDER_A_JOB,
                    pod,
                    f"{'/'.join(_id(seen))} was on it after it was called drained",
                )
                del self.drained[pod]

    def on_replica_seen(self, event: Event) -> None:
        key, pods = _id(event), event["pods"]
        for seen in filter(None, (self.replicas.get(key), event)):
            self.check_stay(seen, event["unchanged_at"])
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
        self.scheduler_unreadable = True

    def on_scheduler_read(self, event: Event) -> None:
        self.scheduler_unreadable = False

    def on_paused(self, event: Event) -> None:
        self.stopped_by = event["event"]
        self.rechecked.clear()

    on_aborted = on_paused

    def on_resumed(self, event: Event) -> None:
        if (saw := event.get("revision")) not in (None, self.revision - 1):
            what = f"it was decided at revision {saw}, and applied at {self.revision - 1}"
            self.flag(Rule.ONLY_WHAT_WAS_SEEN, event["event"], what)
        self.stopped_by = None
        self.pods_out = CountOrShare.parse(event.get("pods_out") or self.pods_out)

    on_approved = on_resumed

    def on_bound(self, event: Event) -> None:
        self.bound_to = event["scheduler"]

    def on_scheduler_seen(self, event: Event) -> None:
        self.scheduler_in_use = event["scheduler"]

    def on_site_fault(self, event: Event) -> None:
        self.site_fault = event["reason"]
        self.rechecked.clear()

    def on_site_fault_cleared(self, event: Event) -> None:
        self.site_fault = None

    def on_pod_rechecked(self, event: Event) -> None:
        self.closed.discard(event["pod"])
        if event["usable"]:
            self.rechecked.add(event["pod"])

    def on_pod_rechecking(self, event: Event) -> None:
        self.rechecked.discard(event["pod"])

    def on_recovered(self, event: Event) -> None:
        """Forget the work in flight, which a recovery has taken over."""
        for each in (self.stops, self.destinations, self.drained, self.ours_to_disturb):
            each.clear()
        for names in (self.out, self.preparing, self.closed, self.patching, self.started):
            names.clear()
        self.unverified.clear()
        self.powered_off.clear()

    def on_halted(self, event: Event) -> None:
        self.is_halted = True

    def on_halt_lifted(self, event: Event) -> None:
        self.is_halted = False

    def on_gate(self, event: Event) -> None:
        if event["verdict"] == "pass" or event.get("goes_on"):
            self.gates_passed = event["wave"]

    def check_admission(self, subject: str) -> None:
        if self.scheduler_unreadable:
            self.flag(
                Rule.UNKNOWN_BLOCKS, subject, "it was begun while the scheduler could not be read"
            )
        if self.site_fault:
            self.flag(Rule.UNKNOWN_BLOCKS, subject, f"it was begun although {self.site_fault}")
        if self.bound_to and self.scheduler_in_use not in (None, self.bound_to):
            what = f"it was begun under {self.scheduler_in_use}, and planned for {self.bound_to}"
            self.flag(Rule.BOUND_TO_ITS_PLAN, subject, what)
        if self.stopped_by:
            self.flag(
                Rule.ONE_CLAIM, subject, f"it was begun after the rollout was {self.stopped_by}"
            )
        if not self.is_in_a_window(self.now):
            self.flag("windows", subject, "it was begun outside every window")

    def is_in_a_window(self, t: float) -> bool:
        moments = [self.ground.began + t + shift for shift in (0, -_LEEWAY, _LEEWAY)]
        windows = self.policy.windows
        return not windows or any(_is_open(w, moment) for w in windows for moment in moments)

    def check_power_ramp(
        self, subject: str, fabric: str, megawatts: float, shares: bool = False
    ) -> None:
        """Check a change in load against the power ramp.

        Only a load that can't be split may exceed it: one pod, one replica, or the replicas that
        share a pod or a leaf.
        """
        limit = self.policy.limits.power_mw_per_minute
        if limit is None:
            return
        recent = [mw for t, mw in self.power_changes[fabric] if self.now - t < 59.8]
        is_alone = not recent or (
            shares and self.power_changes[fabric][-len(recent)][0] == self.now
        )
        self.power_changes[fabric].append((self.now, megawatts))
        if not is_alone and (total := sum(recent) + megawatts) > limit + 1e-4:
            self.flag("limits.power_mw_per_minute", subject, f"{total:.3g} MW in one minute")

    def on_pod_preparing(self, event: Event) -> None:
        pod = event["pod"]
        self.preparing.add(pod)
        if pod in self.marked["taken_elsewhere"]:
            self.flag(Rule.ONE_CLAIM, pod, "it was claimed while another rollout had it")
        if self.policy.stage_while_running and not self.ground.in_place:
            if self.ground.waves[pod] > 1 and not self.gates_passed:
                self.flag(Rule.ONE_CLAIM, pod, "it was staged before the first gate had passed")
            if len(self.preparing) > self.limit_of(self.policy.limits.pods_staging):
                self.flag("limits.pods_staging", pod, f"{len(self.preparing)} pods at once")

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
        # A share allows the largest job, or one for each of the pods that share a leaf.
        largest = max(map(len, jobs.values()), default=0)
        largest *= max(map(len, self.ground.sharing_leaves.values()), default=1)
        if len(self.closed) > self.limit_of(self.policy.limits.pods_closing, largest):
            self.flag("limits.pods_closing", event["pod"], f"{len(self.closed)} pods at once")

    def on_pod_reserved(self, event: Event) -> None:
        pod, pool = event["pod"], self.ground.pools[event["pod"]]

        def is_spare(name: str) -> bool:
            taken = name in self.marked["held"] or name in self.closed or self.on_pod[name]
            return self.is_healthy(name) and not taken

        for_a_replica = any(pod in pods for pods in self.destinations.values())
        if is_spare(pod) and not for_a_replica:
            left = sum(p == pool and is_spare(name) for name, p in self.ground.pools.items()) - 1
            if left < (reserve := self.ground.reserves.get(pool, 0)):
                self.flag(
                    Rule.SPARE_RESERVE,
                    pod,
                    f"holding it left {left} spares of a reserve of {reserve}",
                )
        self.marked["held"].add(pod)

    def on_pod_released(self, event: Event) -> None:
        pod = event["pod"]
        devices = {self.ground.device_of.get(node, node) for node in event.get("nodes", ())}
        if pod in self.out or (devices and pod in self.marked["quarantined"]):
            self.flag(Rule.OWN_HOLDS_ONLY, pod, "its holds were lifted while it was not healthy")
        if unhealthy := sorted(devices & self.unverified):
            self.flag(
                Rule.OWN_HOLDS_ONLY,
                pod,
                f"the hold on {some(unhealthy)} was lifted before verification",
            )

    def check_start(self, pod: str) -> None:
        self.check_admission(pod)
        takes = self.ground.p90.get(self.ground.pools[pod][1], 0.0)
        if self.is_in_a_window(self.now) and not self.is_in_a_window(self.now + takes):
            self.flag("windows", pod, "it was forecast to overrun its window")
        if self.ground.waves[pod] > self.gates_passed + 1:
            self.flag(
                Rule.ONE_CLAIM, pod, f"it went before the gate of wave {self.ground.waves[pod] - 1}"
            )
        if pod in self.marked["taken_elsewhere"] or pod in self.marked["out_elsewhere"]:
            self.flag(Rule.ONE_CLAIM, pod, "it was claimed while another rollout had it")

    def on_pod_patching(self, event: Event) -> None:
        self.check_start(event["pod"])
        self.patching.add(event["pod"])
        if len(self.patching) > self.limit_of(self.policy.limits.pods_staging):
            self.flag("limits.pods_staging", event["pod"], f"{len(self.patching)} pods at once")

    def on_pod_out(self, event: Event) -> None:
        pod = event["pod"]
        self.check_start(pod)
        if staying := sorted(self.on_pod[pod] - self.stops.keys()):
            self.flag(Rule.NO_WORK_UNDER_A_JOB, pod, f"it went out under {'/'.join(staying[0])}")
        if pod not in self.marked["reserved"]:
            self.flag(
                Rule.NO_WORK_UNDER_A_JOB, pod, "it went out before the scheduler showed our holds"
            )
        if self.bound_to and self.on_pod[pod] and pod not in self.rechecked:
            what = "a replica was stopped for it, and it had not just answered as usable"
            self.flag(Rule.LOOK_BEFORE_STOPPING, pod, what)
        self.rechecked.discard(pod)
        if not self.on_pod[pod]:
            fabric, platform = self.ground.pools[pod]
            megawatts = self.ground.platforms[platform].kw / 1000
            self.check_power_ramp(pod, fabric, megawatts, pod in self.ground.sharing_leaves)
        self.closed.discard(pod)
        self.out.add(pod)
        out = len(self.out | self.marked["quarantined"] | self.marked["out_elsewhere"])
        limit = self.limit_of(self.pods_out, self.largest_to_stay_down + 1)
        if out > limit and pod not in self.marked["quarantined"]:
            self.flag(
                Rule.PODS_OUT, pod, f"{out} pods were out, and limits.pods_out allows {limit}"
            )

    def on_pod_drained(self, event: Event) -> None:
        if event["pod"] in self.out:
            self.drained[event["pod"]] = (self.now, math.inf)
        self.ours_to_disturb[event["pod"]] = set(event["devices"])
        for device in event["devices"]:
            self.stay_off.pop(device, None)  # each is checked again
        self.not_ours = self.not_ours - set(event["devices"]) | set(event["held_by_others"])

    def on_device_found_off(self, event: Event) -> None:
        if self.bound_to and event["device"] in self.powered_off:
            what = "we had powered it off, and then took it for someone else's doing"
            self.flag(Rule.FINISH_WHAT_WE_BEGAN, event["device"], what)
        if not self.policy.power_on_if_found_off:
            self.stay_off[event["device"]] = "we had found it off"

    def on_device_failed(self, event: Event) -> None:
        self.stay_off[event["device"]] = event["reason"]

    def on_device_action(self, event: Event) -> None:
        device, does = event["device"], event["does"]
        if self.is_halted and not event["action"].startswith("on:"):
            self.flag("halt", device, f"{event['action']!r} was sent during a halt")
        if does == "check":
            return
        if does == "stage":
            if not self.policy.stage_while_running:
                self.flag(
                    Rule.NO_WORK_UNDER_A_JOB,
                    device,
                    "it was staged, and the policy does not opt in",
                )
        elif device in self.not_ours:
            rule = Rule.SAFE_POWER_ON if does == "power_on" else Rule.NO_WORK_UNDER_A_JOB
            self.flag(rule, device, "someone else held it")
        elif device not in self.ours_to_disturb.get(event["pod"], ()):
            self.flag(
                Rule.NO_WORK_UNDER_A_JOB,
                device,
                f"{event['action']!r} was sent while it was not drained and held",
            )
        elif does == "power_on" and device in self.stay_off:
            self.flag(
                Rule.SAFE_POWER_ON, device, f"it was powered on, though {self.stay_off[device]}"
            )
        if does in ("power_on", "power_off"):
            self.unverified.add(device)
        if does == "power_off" and self.bound_to:
            self.powered_off.add(device)
        elif event["action"].startswith("on:"):
            self.powered_off.discard(device)

    def on_devices_verified(self, event: Event) -> None:
        self.unverified -= set(event["devices"])
        self.powered_off -= set(event["devices"])
        self.ours_to_disturb.get(event["pod"], set()).difference_update(event["devices"])

    def on_pod_relisted(self, event: Event) -> None:
        self.ground.pools[event["pod"]] = (event["fabric"], event["platform"])

    def on_pod_mended(self, event: Event) -> None:
        self.on_pod_back(event)

    def on_pod_back(self, event: Event) -> None:
        pod = event["pod"]
        for leaf, pods in self.switches.restarting.items():
            if pod in pods:
                self.flag(Rule.LEAF_WITH_ITS_PODS, pod, f"it came back before its leaf {leaf} did")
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
            self.flag(Rule.UNKNOWN_BLOCKS, pod, f"it came back with only {verified} verified")

    def on_pod_quarantined(self, event: Event) -> None:
        self.out.discard(event["pod"])
        self.patching.discard(event["pod"])
        self.marked["quarantined"].add(event["pod"])

    def on_replica_stop(self, event: Event) -> None:
        key, name = _id(event), "/".join(_id(event))
        if event.get("inherited"):  # the rollout that stopped it is audited for that
            self.stops[key], self.destinations[key] = event, event["promised"]
            return
        seen, may_pause = self.replicas[key], self.policy.training.allow_pause
        self.check_admission(name)
        shares = seen["shares"] or any(pod in self.ground.sharing_leaves for pod in event["origin"])
        fabric = self.ground.pools[event["origin"][0]][0]
        self.check_power_ramp(name, fabric, event["megawatts"], shares)
        self.stops[key] = event
        self.destinations[key] = event["promised"]
        if not seen["movable"]:
            self.flag(Rule.NO_WORK_UNDER_A_JOB, name, "it was stopped, and is not movable")
        down = [
            other
            for other, replica in self.replicas.items()
            if other[0] == key[0] and (other in self.stops or replica["state"] != "running")
        ]
        # Replicas that share a pod have to stop together.
        headroom = 0 if seen["shares"] else self.policy.training.headroom
        if len(down) > max(1, seen["spare_replicas"] - headroom) and not may_pause:
            self.flag(
                Rule.REPLICAS_DOWN, name, f"{len(down)} replicas of its job were down at once"
            )
        ready = [
            pod
            for pod in set(event["promised"])
            if self.is_healthy(pod) and pod in self.marked["reserved"]
            if seen["shares"] or self.on_pod[pod] <= {key}
        ]
        if len(ready) < len(seen["pods"]) and not (seen["spare_replicas"] or may_pause):
            self.flag(
                Rule.DESTINATION_FIRST,
                name,
                f"only {len(ready)} of its {len(seen['pods'])} pods were ready",
            )

    def on_job_told(self, event: Event) -> None:
        self.told[event["job"]] = event

    def on_job_released(self, event: Event) -> None:
        self.told.pop(event["job"], None)

    on_job_wanted = on_job_released

    def why_not_to_end(self, seen: Event) -> str | None:
        """Return why the job of this replica may not be ended now, or None."""
        if seen.get("ready_to_end"):
            return None
        end_after, told = seen.get("end_after"), self.told.get(seen["job"])
        if end_after is None:
            return "neither a rule nor its owner allowed that"
        if told is None or told["end_after"] != end_after:
            return "its owner had not been told that it would be"
        if (had := self.now - told["t"]) < end_after - _ROUNDING:
            return (
                f"its owner was told only {format_duration(round(had))} before, "
                f"and end_after is {format_duration(end_after)}"
            )
        return None

    def on_job_ending(self, event: Event) -> None:
        job = event["job"]
        self.check_admission(job)
        if self.is_halted:
            self.flag("halt", job, "it was ended during a halt")
        seen = next(replica for key, replica in self.replicas.items() if key[0] == job)
        if why := self.why_not_to_end(seen):
            self.flag("end_after", job, f"it was ended, and {why}")
        for pod in event["pods"]:
            others = [self.replicas[key] for key in sorted(self.on_pod[pod]) if key[0] != job]
            if staying := [o for o in others if not o["movable"] and self.why_not_to_end(o)]:
                self.flag("end_after", job, f"it was ended, and {staying[0]['job']} kept {pod}")
            if pod not in self.marked["reserved"]:
                self.flag("end_after", job, f"it was ended before {pod} was held")
            if self.bound_to and pod not in self.rechecked:
                what = f"{job} was ended for it, and it had not just answered as usable"
                self.flag(Rule.LOOK_BEFORE_STOPPING, pod, what)

    def on_replica_placed(self, event: Event) -> None:
        key, pods = _id(event), event["pods"]
        name, origin = "/".join(key), self.stops[key]["origin"]
        self.destinations[key] = pods
        pool = self.ground.pools[origin[0]]
        if len(set(pods)) != len(origin) or any(self.ground.pools[pod] != pool for pod in pods):
            self.flag(
                Rule.ALWAYS_RESTART, name, f"it was given {some(pods)} in place of {some(origin)}"
            )
        if unhealthy := [pod for pod in pods if not self.is_healthy(pod)]:
            self.flag(
                Rule.OWN_HOLDS_ONLY,
                name,
                f"it was started on {some(unhealthy)}, which was not healthy",
            )
        self.check_power_ramp(name, pool[0], self.stops[key]["megawatts"])

    def on_replica_start(self, event: Event) -> None:
        self.started.add(_id(event))

    def on_replica_running(self, event: Event) -> None:
        key = _id(event)
        if key not in self.started and self.replicas.get(key, {}).get("state") == "stopped":
            self.flag(Rule.ALWAYS_RESTART, "/".join(key), "it was left stopped")
        self.stops.pop(key, None)
        self.destinations.pop(key, None)
        self.started.discard(key)

    on_replica_gone = on_replica_running

    def on_replica_handed_over(self, event: Event) -> None:
        self.stops.pop(_id(event), None)

    def on_ended(self, event: Event) -> None:
        for seen in self.replicas.values():
            self.check_stay(seen, self.now)
        for key in sorted(self.stops.keys() - self.started):
            self.flag(Rule.ALWAYS_RESTART, "/".join(key), "the rollout ended with it stopped")
