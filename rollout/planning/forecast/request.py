"""Defines the inputs of a plan, and sets up the rollout that they describe."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

from rollout.model.ethernet import EthernetPlan
from rollout.model.jobs import Job
from rollout.model.plan import PlanBasis, PlannedChange, PlannedPath, RateSource, RollbackTargets
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.model.release import Release
from rollout.model.states import Mode, PodStep, Purpose
from rollout.planning.decide.index import FleetIndex
from rollout.planning.forecast.ethernet import opening_planes
from rollout.planning.forecast.sampling import PodSamples, Recorded
from rollout.planning.forecast.waves import count_spares, cut_waves
from rollout.planning.forecast.work import Variant, Work, work_for
from rollout.planning.gates.canary import ASSUMED_GPU_HOURS_BETWEEN
from rollout.planning.state import FleetState, PlaneView, PodView, Tactics

# The fewest and the most pod upgrades to sample for a platform. A replica of 128 pods waits for its
# few slowest, so a large fleet's sample must include a few hundred slow ones.
_SAMPLE_SIZES = (500, 4_000)


@dataclass
class Request:
    """Holds everything that a plan is made from."""

    bundle: str
    release: Release
    policy: Policy
    platforms: dict[str, Platform]
    fleet: dict[str, PodView]
    jobs: list[Job]
    selected: list[str]  # those not `upgraded` need the bundle
    unfit: dict[str, str]  # pods that the inventory already shows can't be upgraded, and why
    devices: dict[str, list[str]] = field(default_factory=dict)  # see `Plan.devices`
    mode: Mode = Mode.OUTAGE
    purpose: Purpose = Purpose.UPGRADE
    rollback_targets: RollbackTargets | None = None
    changes: list[PlannedChange] = field(default_factory=list)
    paths: list[PlannedPath] = field(default_factory=list)
    downgrade: str | None = None
    stones: dict[str, Release] = field(default_factory=dict)  # by name
    basis: PlanBasis | None = None
    mtbi: float = ASSUMED_GPU_HOURS_BETWEEN  # the mean GPU-hours between interruptions
    mtbi_source: RateSource = "assumed"
    now: float = 0.0  # epoch seconds
    image_sizes: dict[str, int] = field(default_factory=dict)  # by SHA-256
    checks: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    ethernet: EthernetPlan | None = None  # its spines' waves are numbered from 1
    # These four are by platform.
    shelves_in_a_rack: dict[str, int] = field(default_factory=dict)  # the most
    needed: dict[str, Collection[tuple[Kind, str]]] = field(default_factory=dict)
    # How many pods do each variant. One that was never scanned can stage, and needs every stone.
    variants: dict[str, Counter[Variant]] = field(default_factory=dict)
    recorded: dict[str, list[Recorded]] = field(default_factory=dict)

    @property
    def staging(self) -> bool:
        return self.policy.stage_while_running and self.mode is Mode.OUTAGE

    @property
    def pods_to_upgrade(self) -> list[str]:
        """Return the selected pods that don't have the bundle yet."""
        return [name for name in self.selected if not self.fleet[name].upgraded]

    def able_to_stage(self) -> "Request":
        """Return this request as it would be if every device could stage its images."""
        variants: dict[str, Counter[Variant]] = {platform: Counter() for platform in self.variants}
        for platform, counts in self.variants.items():
            for variant, pods in counts.items():
                variants[platform][replace(variant, unstaged=frozenset())] += pods
        return replace(self, variants=variants)

    def work(self, platform: str) -> Work:
        """Return the work that most of the platform's pods have to do."""
        return self.works(platform).most_common(1)[0][0]

    def works(self, platform: str) -> Counter[Work]:
        """Count the platform's pods by the work that they have to do."""
        shelves, needed = self.shelves_in_a_rack.get(platform, 0), self.needed.get(platform)
        profile = self.platforms[platform].within(self.policy.budget.p90)
        works: Counter[Work] = Counter()
        leaves = self._leaf_seconds(platform)
        for variant, pods in (self.variants.get(platform) or {Variant(): 1}).items():
            stones = [(self.stones[name], images) for name, images in variant.stones]
            steps = [*stones, (self.release, needed)]
            work = work_for(steps, profile, shelves, self.image_sizes, variant.unstaged)
            staging = self.staging and not variant.goes_down
            works[replace(work, staging=staging, leaves=leaves)] += pods
        return works

    def _leaf_seconds(self, platform: str) -> tuple[float, float] | None:
        pods = (
            (pod for group in self.ethernet.leaves for pod in group.pods) if self.ethernet else ()
        )
        if self.ethernet and any(self.fleet[pod].pool[1] == platform for pod in pods):
            times = self.ethernet.times
            return times.stage, times.restart + times.verify
        return None


@dataclass
class Scenario:
    """Holds a request with its waves and sampled pod times, ready to be simulated."""

    request: Request
    tactics: Tactics = field(default_factory=Tactics)
    as_usual: bool = False  # simulate usual practice; see Work.as_usual
    paces: dict[str, float] = field(default_factory=dict)  # by platform; see PodSamples

    @cached_property
    def index(self) -> FleetIndex:
        """Return an index of the fleet as it is before the rollout."""
        request = self.request
        jobs = request.jobs if request.mode is Mode.OUTAGE else []
        return FleetIndex(FleetState(request.fleet, request.platforms, jobs, {}, 1, {}), 0)

    @cached_property
    def waves(self) -> list[list[str]]:
        return list(filter(None, self._waves_as_written))

    def approvals(self) -> list[int]:
        """Return `approve_after` in the numbers that the waves have once empty ones are dropped.

        Otherwise a later and larger wave would take a dropped one's number, and go unapproved.
        """
        written = self._waves_as_written
        numbers = self.request.policy.approve_after
        approvals = {max(n - written[:n].count([]), 1) for n in numbers}
        if 1 in numbers:  # which asks for an approval after the canary
            approvals.update(plane.wave for plane in self._planes() if plane.is_canary)
        return sorted(approvals)

    def _planes(self) -> list[PlaneView]:
        ethernet = self.request.ethernet
        return opening_planes(ethernet, len(self.waves)) if ethernet else []

    @cached_property
    def _waves_as_written(self) -> list[list[str]]:
        request = self.request
        fit = [name for name in request.pods_to_upgrade if name not in request.unfit]
        return cut_waves(request.fleet, fit, self.index, request.policy)

    @cached_property
    def samples(self) -> dict[str, PodSamples]:
        request, samples = self.request, {}
        pods = [request.fleet[name].pool[1] for name in request.pods_to_upgrade]
        for platform in sorted(set(pods)):
            least, most = _SAMPLE_SIZES
            size = min(max(20 * pods.count(platform), least), most)
            work, mix = request.work(platform), request.works(platform)
            if self.as_usual:
                work, mix = work.as_usual(), Counter()
            recorded, pace = request.recorded.get(platform, ()), self.paces.get(platform, 1.0)
            samples[platform] = PodSamples(work, size, recorded, pace, mix)
        return samples

    def opening_state(self) -> FleetState:
        """Return the state that the planner sees when the rollout starts."""
        request, pods = self.request, {}
        for number, wave in enumerate(self.waves, start=1):
            for name in wave:
                pod = pods[name] = request.fleet[name].copy()
                pod.step, pod.wave = PodStep.PENDING, number
        pods |= {name: pod for name, pod in request.fleet.items() if name not in pods}
        for name in [name for name, pod in pods.items() if pod.other_rollout]:
            pod = pods[name] = pods[name].copy()
            pod.other_rollout, pod.out_elsewhere, pod.usable = None, False, not pod.quarantined
        spares = count_spares(request.fleet, self.index) if request.mode is Mode.OUTAGE else {}
        spine_waves = request.ethernet.spine_waves if request.ethernet else 0
        return FleetState(
            pods,
            request.platforms,
            request.jobs,
            reserves={pool: request.policy.training.reserve_of(n) for pool, n in spares.items()},
            waves=len(self.waves) or int(not spine_waves),
            spine_waves=spine_waves,
            planes=self._planes(),
            times={platform: sample.times for platform, sample in self.samples.items()},
            began=request.now,
            tactics=self.tactics,
            purpose=request.purpose,
            in_place=request.mode is not Mode.OUTAGE,
        )
