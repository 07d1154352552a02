"""Counts the interruptions and the GPU-hours of each bundle, and compares them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import merge

from rollout.model.interruptions import Comparison
from rollout.planning.gates.canary import SequentialTest

Layers = tuple[str, ...]
Group = tuple[str, Layers]  # a platform, and the bundles that its pods have

# In real seconds. Reports that share an id within this time are one incident. Longer would merge
# separate failures that reuse an id, and shorter would count one failure twice.
_ONE_INCIDENT = 3600.0
# In real seconds. A health check may mark a node, and so date its failure, this long afterwards.
_DATED_WITHIN = 900.0


@dataclass(slots=True)
class PodExposure:
    """Holds one pod's bundles and load at the current point of a sweep."""

    platform: str
    full_load: int
    layers: Layers = ()
    gpus: int | None = None  # running; None: nobody looked, so it is taken to be in use
    disturbed_by: set[object] = field(default_factory=set)

    @property
    def group(self) -> Group:
        return self.platform, self.layers

    @property
    def running(self) -> int:
        if self.disturbed_by:
            return 0
        return self.full_load if self.gpus is None else self.gpus


@dataclass(frozen=True, slots=True)
class Change:
    """Records a change in a pod's bundles or load, or in what a rollout is doing to it."""

    at: float
    pod: str
    layers: Layers | None = None
    gpus: int | None = None
    begins: object = None  # something that a rollout does to it
    ends: object = None


@dataclass(frozen=True, slots=True)
class Incident:
    at: float
    pods: list[str]


@dataclass(frozen=True, slots=True)
class FreeStop:
    """Records that a rollout stopped a replica which had been restarting for `late_by` seconds."""

    at: float
    late_by: float
    pods: list[str]


@dataclass(frozen=True)
class Hit:
    """Records which groups an incident fell on, and the GPUs that each group had at risk."""

    groups: set[Group]
    running: dict[Group, int]  # at that moment


@dataclass
class Exposure:
    """Holds the GPU time of each group in a period, and the incidents in that period."""

    gpu_seconds: dict[Group, float] = field(default_factory=lambda: defaultdict(float))
    hits: list[Hit] = field(default_factory=list)
    caused_by_us: int = 0


def incidents_of(reports: Iterable[tuple[float, str, str]]) -> list[Incident]:
    """Group reports of (time, id, pod) into incidents, in order of time."""
    incidents: list[Incident] = []
    latest: dict[str, Incident] = {}
    for at, name, pod in sorted(reports):
        if name not in latest or at - latest[name].at > _ONE_INCIDENT:
            latest[name] = Incident(at, [])
            incidents.append(latest[name])
        latest[name].pods.append(pod)
    return incidents


def before_their_stops(incidents: list[Incident], stops: Iterable[FreeStop]) -> list[Incident]:
    """Date the interruption behind each free stop to just before its replica restarted.

    One that was dated later would pass for our own doing, and flatter the old firmware.
    """
    incidents = list(incidents)
    for stop in stops:
        restarted, pods = stop.at - stop.late_by, set(stop.pods)
        for position, incident in enumerate(incidents):
            is_near = restarted - _DATED_WITHIN <= incident.at <= stop.at + _DATED_WITHIN
            if is_near and not pods.isdisjoint(incident.pods):
                incidents[position] = Incident(min(incident.at, restarted - 1e-3), incident.pods)
                break
    return sorted(incidents, key=lambda incident: incident.at)


def sweep(
    pods: dict[str, PodExposure],
    changes: Iterable[Change],
    incidents: Iterable[Incident],
    since: float,
    until: float,
) -> Exposure:
    """Replay changes and incidents, and total each group's GPU time and interruptions.

    Both must be in order of time. Changes before `since` only set the starting state.
    """
    exposure = Exposure()
    running: Counter[Group] = Counter()
    idle: Counter[Group] = Counter()

    def add_gpus(pod: PodExposure, sign: int) -> None:
        running[pod.group] += sign * pod.running
        idle[pod.group] += sign * pod.full_load * (pod.gpus == 0 and not pod.disturbed_by)

    for pod in pods.values():
        add_gpus(pod, 1)
    counted_to = since

    def count_up_to(now: float) -> None:
        nonlocal counted_to
        if now > counted_to:
            for group, gpus in running.items():
                exposure.gpu_seconds[group] += gpus * (now - counted_to)
            counted_to = now

    both: list[Iterable[Change | Incident]] = [changes, incidents]
    for each in merge(*both, key=lambda each: each.at):
        if each.at > until:
            break
        count_up_to(each.at)
        if isinstance(each, Change):
            pod = pods[each.pod]
            add_gpus(pod, -1)
            _apply(each, pod)
            add_gpus(pod, 1)
        elif each.at >= since:
            affected = [pods[name] for name in set(each.pods)]
            if any(pod.disturbed_by for pod in affected):
                exposure.caused_by_us += 1
                continue
            # An idle pod is compared with the other idle ones, or it could only ever look bad.
            at_risk = running if any(pod.running for pod in affected) else idle
            exposure.hits.append(Hit({pod.group for pod in affected}, at_risk.copy()))
    count_up_to(until)
    return exposure


def _apply(change: Change, pod: PodExposure) -> None:
    if change.layers is not None:
        pod.layers = change.layers
    if change.gpus is not None:
        pod.gpus = change.gpus
    if change.begins:
        pod.disturbed_by.add(change.begins)
    pod.disturbed_by.discard(change.ends)


def compare(exposure: Exposure, bundle: str) -> Comparison:
    """Test the pods that have `bundle` against those that don't.

    Each platform is compared only with itself, and only while it has pods on both sides.
    """
    test, hits = SequentialTest(), Counter[bool]()
    tried_on = {platform for platform, layers in exposure.gpu_seconds if bundle in layers}
    for hit in exposure.hits:
        sides = {(platform, bundle in layers) for platform, layers in hit.groups}
        if len(sides) > 1:
            continue  # an incident on both sides is evidence against neither
        platform, is_canary = sides.pop()
        gpus = Counter[bool]()
        for (other, layers), running in hit.running.items():
            gpus[bundle in layers] += running if other == platform else 0
        hits[is_canary] += platform in tried_on
        test.observe(gpus[True] / gpus.total(), is_canary)
    hours: dict[bool, float] = defaultdict(float)
    for (platform, layers), seconds in exposure.gpu_seconds.items():
        hours[bundle in layers] += seconds / 3600 if platform in tried_on else 0
    return Comparison(
        canary_interruptions=hits[True],
        canary_gpu_hours=round(hours[True], 1),
        control_interruptions=hits[False],
        control_gpu_hours=round(hours[False], 1),
        evidence=round(test.evidence, 2),
        alarm=test.alarm,
        ruled_out=test.ruled_out,
    )
