"""Samples random pod upgrades, from a platform's profile or from a site's recorded times."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import NormalDist

from rollout.model.plan import PodTimes
from rollout.planning.forecast.work import ImageWork, Work

# Every step time is log-normal, with a sigma of 0.1. Picking a quantile is quicker than drawing.
_FACTORS = [math.exp(NormalDist(0, 0.1).inv_cdf((n + 0.5) / 1024)) for n in range(1024)]
# An assumption. A check only reads, so it is short next to any write.
_CHECK_SECONDS = 10.0
# Recorded times replace the profile's once there are this many. With fewer, a P90 means nothing.
ENOUGH_RECORDED = 10


@dataclass(frozen=True, slots=True)
class Recorded:
    """Holds the times of one real pod upgrade at this site."""

    work: str
    prepare: float
    out: float
    finish: float


@dataclass(frozen=True, slots=True)
class PodDraw:
    """Holds the times and the outcome of one simulated pod upgrade."""

    prepare: float
    out: float  # the pod upgrade time, from when its jobs have gone
    finish: float  # until its last tray is verified or given up
    devices: int
    dead_trays: int
    quarantined: bool
    usable: bool
    flashing: float = 0.0  # the share of `out`
    verifying: float = 0.0


class PodSamples:
    """Holds sampled upgrades of one platform's pods, which all simulations pick from."""

    def __init__(
        self,
        work: Work,
        size: int,
        recorded: Sequence[Recorded] = (),
        pace: float = 1.0,
        mix: Counter[Work] | None = None,
    ) -> None:
        """Sample about `size` upgrades.

        `pace` is how much slower than its profile the site has been at other work. Where the pods
        differ, `mix` counts the pods that do each work, and `work` is the commonest.
        """
        mix = mix or Counter([work])
        self.draws: list[PodDraw] = []
        for each, pods in mix.items():
            sampler = _PodSampler(each, faults=True)
            self.draws += [sampler.pod() for _ in range(math.ceil(size * pods / mix.total()))]
        size = len(self.draws)
        fault_free = _PodSampler(work, faults=False)
        self.typical = sorted((fault_free.pod() for _ in range(9)), key=_out)[4]
        # Recorded times would hide what a longer path costs, and must not be recorded as one work.
        is_uneven = len({each.restarts for each in mix}) > 1
        name = " or ".join(sorted({each.name for each in mix})) if is_uneven else work.name
        alike = [pod for pod in recorded if pod.work == name and not is_uneven]
        if is_enough := len(alike) >= ENOUGH_RECORDED:
            by_profile = self.typical.out
            self._take_times_from(alike)
            pace = self.typical.out / by_profile if by_profile else 1.0
        elif pace != 1:
            self.typical, *self.draws = (
                replace(d, prepare=d.prepare * pace, out=d.out * pace, finish=d.finish * pace)
                for d in (self.typical, *self.draws)
            )
        self.pace = pace
        out = sorted(map(_out, self.draws))
        self.times = PodTimes(
            source="recorded" if is_enough else "profile",
            recorded_pods=len(alike),
            work=name,
            out_percentiles=[round(out[(2 * n + 1) * size // 200]) for n in range(100)],
            staging_bytes=work.bytes_to_send(stageable_only=True) if work.staging else 0,
            out_bytes=work.bytes_to_send(),
        )

    def _take_times_from(self, recorded: list[Recorded]) -> None:
        """Replace the sampled times with recorded times of the same rank.

        Failures still come from the profile, as do delays too rare to have been recorded yet.
        """
        recorded, size = sorted(recorded, key=_out), len(self.draws)
        self.draws.sort(key=_out)
        for rank, draw in enumerate(self.draws):
            index = rank * (len(recorded) + 1) // size
            pod = recorded[min(index, len(recorded) - 1)]
            if not draw.quarantined and (index < len(recorded) or draw.out < pod.out):
                finish = max(pod.finish, draw.finish if draw.dead_trays else 0)
                self.draws[rank] = replace(draw, prepare=pod.prepare, out=pod.out, finish=finish)
        median = recorded[len(recorded) // 2]
        self.typical = replace(
            self.typical, prepare=median.prepare, out=median.out, finish=median.finish
        )


def _out(pod: PodDraw | Recorded) -> float:
    return pod.out


def _rounds(images: Sequence[ImageWork]) -> list[list[ImageWork]]:
    return [list(same) for _, same in groupby(images, lambda image: image.round)] or [[]]


class _PodSampler:
    """Simulates one pod's upgrade, device by device."""

    def __init__(self, work: Work, faults: bool) -> None:
        self._random = random.Random(0)
        self._work = work
        self._platform = work.platform
        self._faults = faults

    def pod(self) -> PodDraw:
        work, platform = self._work, self._platform
        times = platform.times
        switches = range(platform.switch_trays if work.switch else 0)
        trays = range(platform.compute_trays)
        enough = len(trays) if work.one_at_a_time else platform.trays_to_release

        staging = [self._stage(work.tray) for _ in trays]
        staging += [self._stage(work.switch) for _ in switches]
        staging += [self._time(work.leaves[0])] if work.leaves else []
        prepare = _CHECK_SECONDS + max(staging)

        shelves = sum(self._flash(work.shelf) for _ in range(work.shelves_in_a_rack))
        first_of_switch, *later_of_switch = _rounds(work.switch)
        first_of_tray, *later_of_tray = _rounds(work.tray)
        switches_armed = max((shelves + self._flash(first_of_switch) for _ in switches), default=0)
        trays_begin = max(shelves, switches_armed if work.one_at_a_time else 0)
        armed = [trays_begin + self._flash(first_of_tray) for _ in trays]
        flashed = max(sorted(armed)[enough - 1], switches_armed)
        restart = times.controller_reset if work.keeps_power else times.switch_restart
        switches_up = flashed + max(
            (self._restart(restart) + self._more(later_of_switch, restart) for _ in switches),
            default=0,
        )

        good, dead = [], []
        for ready in armed:
            off = max(ready, flashed) + self._time(times.power_off)
            if work.keeps_power:
                reset = self._restart(times.controller_reset) if work.tray else 0
                reset += self._more(later_of_tray, times.controller_reset)
                good.append(max(max(ready, flashed) + reset, switches_up))
            elif (work.shelf or work.leaves) and not (work.tray or switches):
                good.append(ready)
            elif self._happens(platform.faults.dead_tray):
                dead.append(off + platform.deadlines.restart)
            else:
                cycled = off + (self._restart(times.aux_cycle) if work.tray else 0)
                boot = times.host_boot + times.verify + times.power_off
                cycled += self._more(later_of_tray, times.aux_cycle, besides=boot)
                booted = max(cycled, switches_up) + self._time(times.host_boot)
                good.append(booted + self._time(times.verify))
        if work.leaves:  # usual practice restarts them afterwards, with another tool
            leaves_back = self._time(work.leaves[1])
            good = [t + leaves_back if work.one_at_a_time else max(t, leaves_back) for t in good]
        finish = max(good + dead)
        quarantined = len(good) < platform.least_good_trays
        out = sorted(good)[enough - 1] if len(good) >= enough else finish
        boots = not work.keeps_power and bool(work.tray or switches)
        return PodDraw(
            prepare=prepare,
            out=out,
            flashing=flashed / (out or 1),
            verifying=times.verify / (out or 1) if boots else 0.0,
            finish=finish,
            devices=len(trays) + len(switches),
            dead_trays=len(dead),
            quarantined=quarantined,
            usable=not quarantined and len(good) >= platform.trays_needed,
        )

    def _more(self, rounds: list[list[ImageWork]], restart: float, besides: float = 0.0) -> float:
        """Return the time for the rounds after the first. Each is some writes and a restart."""
        return sum(
            self._time(besides) + self._flash(images) + self._restart(restart) for images in rounds
        )

    def _stage(self, images: tuple[ImageWork, ...]) -> float:
        if not self._work.staging:
            return 0.0
        return self._write([image for image in images if image.stageable], arming=False)

    def _flash(self, images: Sequence[ImageWork]) -> float:
        return self._write(images, arming=self._work.staging)

    def _write(self, images: Sequence[ImageWork], arming: bool) -> float:
        times, faults = self._platform.times, self._platform.faults
        if not images:
            return 0.0
        busy_until: dict[str, float] = {}
        for index, image in enumerate(images):
            start = max(index * times.upload_gap, busy_until.get(image.lane, 0.0))
            if arming and image.stageable:  # it writes nothing, so it can't stall
                took = self._time(times.arm)
            else:
                took = self._time(image.seconds)
                took += faults.stall if self._happens(faults.stalled_write) else 0.0
            busy_until[image.lane] = start + took
        return max(busy_until.values())

    def _restart(self, typical: float) -> float:
        slow = self._happens(self._platform.faults.slow_restart)
        return self._time(typical) + (self._platform.faults.slow_by if slow else 0.0)

    def _time(self, typical: float) -> float:
        return typical * _FACTORS[self._random.getrandbits(10)]

    def _happens(self, chance: float) -> bool:
        return self._faults and self._random.random() < chance
