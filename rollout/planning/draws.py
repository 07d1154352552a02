"""Random pod upgrades, drawn device by device from a platform's step times and fault rates."""

import math
import random
from dataclasses import dataclass

from rollout.model.platform import Kind, Platform

_SIGMA = 0.1  # every step time is log-normal
_CHECK_SECONDS = 10.0


@dataclass(frozen=True)
class Work:
    """What a bundle asks of one platform."""

    platform: Platform
    tray_controllers: tuple[str, ...]  # the controller of each tray image, in order
    switch_images: int
    staged: bool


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
        switches = platform.switch_trays if work.switch_images else 0
        trays = range(platform.compute_trays)
        enough = platform.trays_to_release

        prepare = _CHECK_SECONDS
        if work.staged:
            writes = [self._flash(work, Kind.COMPUTE, arming=False) for _ in trays]
            writes += [self._flash(work, Kind.SWITCH, arming=False) for _ in range(switches)]
            prepare += max(writes)

        armed = [self._flash(work, Kind.COMPUTE, work.staged) for _ in trays]
        switches_armed = [self._flash(work, Kind.SWITCH, work.staged) for _ in range(switches)]
        flashed = max([sorted(armed)[enough - 1], *switches_armed])
        restarts = [self._restart(platform, platform.times.switch_restart) for _ in range(switches)]
        switches_up = flashed + max(restarts, default=0.0)

        good, dead = [], []
        for ready in armed:
            off = max(ready, flashed) + self._time(platform.times.power_off)
            if self._happens(platform.faults.dead_tray):
                dead.append(off + platform.deadlines.restart)
                continue
            cycled = off + self._restart(platform, platform.times.aux_cycle)
            booted = max(cycled, switches_up) + self._time(platform.times.host_boot)
            good.append(booted + self._time(platform.times.verify))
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

    def _flash(self, work: Work, kind: Kind, arming: bool) -> float:
        times, faults = work.platform.times, work.platform.faults
        controllers = work.tray_controllers if kind is Kind.COMPUTE else ("",) * work.switch_images
        busy_until: dict[str, float] = {}
        for index, controller in enumerate(controllers):
            start = max(index * times.upload_gap, busy_until.get(controller, 0.0))
            # Arming writes nothing, so it can't stall.
            stalls = not arming and self._happens(faults.stalled_write)
            took = self._time(times.arm if arming else times.write(kind))
            busy_until[controller] = start + took + (faults.stall if stalls else 0.0)
        return max(busy_until.values(), default=0.0)

    def _restart(self, platform: Platform, typical: float) -> float:
        slow = self._happens(platform.faults.slow_restart)
        return self._time(typical) + (platform.faults.slow_by if slow else 0.0)

    def _time(self, typical: float) -> float:
        return typical * math.exp(self.random.gauss(0, _SIGMA))

    def _happens(self, chance: float) -> bool:
        return self._faults and self.random.random() < chance
