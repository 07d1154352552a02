"""Random pod upgrades, drawn device by device from a platform's step times and fault rates."""

import math
import random
from dataclasses import dataclass, replace

from rollout.model.platform import Platform

_SIGMA = 0.1  # every step time is log-normal
_CHECK_SECONDS = 10.0


@dataclass(frozen=True)
class ImageWork:
    lane: str  # images in one lane are written in turn
    seconds: float
    staged: bool


@dataclass(frozen=True)
class Work:
    """What a bundle asks of one platform."""

    platform: Platform
    tray: tuple[ImageWork, ...]
    switch: tuple[ImageWork, ...]
    shelf: tuple[ImageWork, ...]
    shelves_in_a_rack: int
    keeps_power: bool


@dataclass(frozen=True)
class PodDraw:
    prepare: float
    out: float  # the pod upgrade time
    finish: float  # from going out until its last tray is verified or given up
    devices: int
    dead_trays: int
    quarantined: bool
    usable: bool


class Dice:
    def __init__(self, seed: int, faults: bool = True) -> None:
        self.random = random.Random(seed)
        self._faults = faults

    def pod(self, work: Work) -> PodDraw:
        platform = work.platform
        times = platform.times
        switches = platform.switch_trays if work.switch else 0
        trays = range(platform.compute_trays)
        enough = platform.trays_to_release

        staging = [self._stage(platform, work.tray) for _ in trays]
        staging += [self._stage(platform, work.switch) for _ in range(switches)]
        prepare = _CHECK_SECONDS + max(staging)

        shelves = sum(self._flash(platform, work.shelf) for _ in range(work.shelves_in_a_rack))
        armed = [shelves + self._flash(platform, work.tray) for _ in trays]
        switches_armed = [shelves + self._flash(platform, work.switch) for _ in range(switches)]
        flashed = max([sorted(armed)[enough - 1], *switches_armed])
        restart = times.controller_reset if work.keeps_power else times.switch_restart
        switches_up = flashed + max(
            (self._restart(platform, restart) for _ in range(switches)), default=0
        )

        good, dead = [], []
        for ready in armed:
            off = max(ready, flashed) + self._time(times.power_off)
            if work.keeps_power or not (work.tray or switches):
                reset = self._restart(platform, times.controller_reset) if work.tray else 0
                good.append(max(ready, flashed, switches_up - reset) + reset)
            elif self._happens(platform.faults.dead_tray):
                dead.append(off + platform.deadlines.restart)
            else:
                cycled = off + (self._restart(platform, times.aux_cycle) if work.tray else 0)
                booted = max(cycled, switches_up) + self._time(times.host_boot)
                good.append(booted + self._time(times.verify))
        finish = max(good + dead)
        quarantined = len(good) < platform.least_good_trays
        return PodDraw(
            prepare=prepare,
            out=sorted(good)[enough - 1] if len(good) >= enough else finish,
            finish=finish,
            devices=platform.compute_trays + switches,
            dead_trays=len(dead),
            quarantined=quarantined,
            usable=not quarantined and len(good) >= platform.trays_needed,
        )

    def _stage(self, platform: Platform, images: tuple[ImageWork, ...]) -> float:
        return self._flash(platform, tuple(replace(i, staged=False) for i in images if i.staged))

    def _flash(self, platform: Platform, images: tuple[ImageWork, ...]) -> float:
        times, faults = platform.times, platform.faults
        busy_until: dict[str, float] = {}
        for index, image in enumerate(images):
            start = max(index * times.upload_gap, busy_until.get(image.lane, 0.0))
            # Arming writes nothing, so it can't stall.
            stalls = not image.staged and self._happens(faults.stalled_write)
            took = self._time(times.arm if image.staged else image.seconds)
            busy_until[image.lane] = start + took + (faults.stall if stalls else 0.0)
        return max(busy_until.values(), default=0.0)

    def _restart(self, platform: Platform, typical: float) -> float:
        slow = self._happens(platform.faults.slow_restart)
        return self._time(typical) + (platform.faults.slow_by if slow else 0.0)

    def _time(self, typical: float) -> float:
        return typical * math.exp(self.random.gauss(0, _SIGMA))

    def _happens(self, chance: float) -> bool:
        return self._faults and self.random.random() < chance
