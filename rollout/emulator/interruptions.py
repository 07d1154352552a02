"""Interrupt the emulated jobs, at a rate or as a trace of real faults did."""

import random
from datetime import UTC, datetime, timedelta
from functools import partial

from rollout.emulator.faults import BadBundle
from rollout.emulator.hardware import Pod, Tray, World
from rollout.emulator.scheduler import Scheduler
from rollout.files.fault_trace import FaultTrace

# This is the rate in the reference scenarios.
USUAL_GPU_HOURS_BETWEEN = 50_000.0
# A bad bundle multiplies the rate by this, which is the largest ratio that the canary tests for.
_REGRESSION = 10
# The InfiniteHBD trace lists only the servers that failed, of 400 with 8 GPUs each.
_SERVERS_IN_A_TRACE, _GPUS_IN_A_SERVER = 400, 8


class Interruptions:
    """This makes busy trays fail, and keeps the list that the scheduler reports."""

    def __init__(self, world: World, pods: list[Pod], scheduler: Scheduler, speed: float) -> None:
        self._world = world
        self._scheduler = scheduler
        self._trays = [tray for pod in pods for tray in pod.trays]
        self._widest = max(tray.pod.platform.gpus_per_tray for tray in self._trays)
        self._speed = speed
        self._random = random.Random(f"{world.seed}/interruptions")
        self._began = datetime.now(UTC) - timedelta(seconds=world.timeline.now / speed)
        self.reported: list[tuple[datetime, str, str]] = []  # when, the pod and the node
        self.restart_jobs = False  # otherwise an interruption is only reported
        self.answers = True

    def begin(self, gpu_hours_between: float) -> None:
        """Start a Poisson process. It draws at a bad bundle's rate, and thins the draws."""
        an_hour = len(self._trays) * self._widest * _REGRESSION / gpu_hours_between

        def candidate() -> None:
            self._consider()
            self.begin(gpu_hours_between)

        self._world.timeline.after(self._random.expovariate(an_hour / 3600), candidate)

    def _consider(self) -> None:
        tray = self._random.choice(self._trays)
        chance = tray.pod.platform.gpus_per_tray / self._widest
        chance /= 1 if tray.runs_bad_bundle(BadBundle.INTERRUPTS) else _REGRESSION
        if self._random.random() < chance:
            self.interrupt(tray)

    def replay(self, trace: FaultTrace) -> None:
        """Give each tray the faults and repair times of one server, from a random day onward.

        A tray with fewer GPUs than a server is that much likelier to have none.
        """
        self.restart_jobs = True
        servers = list(trace.outages.values())
        servers += [[]] * (_SERVERS_IN_A_TRACE - len(servers))
        for tray in self._trays:
            outages, start = self._random.choice(servers), self._random.uniform(0, trace.seconds)
            if self._random.random() < tray.pod.platform.gpus_per_tray / _GPUS_IN_A_SERVER:
                for outage in outages:
                    fail = partial(self.interrupt, tray, outage.lasts)
                    self._world.timeline.after((outage.at - start) % trace.seconds, fail)

    def interrupt(self, tray: Tray, repair_takes: float = 0.0) -> None:
        """Fail a tray, if it is training. The site then holds it for as long as a repair takes."""
        if not self._scheduler.has_job(tray.name):
            return
        if not self.restart_jobs or self._scheduler.interrupt(tray.name, repair_takes):
            at = self._began + timedelta(seconds=self._world.timeline.now / self._speed)
            self.reported.append((at, tray.pod.name, tray.name))

    def since(self, since: datetime) -> list[dict[str, str]]:
        return [
            {
                "id": f"{self._began:%H%M%S}-{number}",
                "time": at.isoformat(),
                "pod": pod,
                "node": node,
            }
            for number, (at, pod, node) in enumerate(self.reported)
            if at >= since
        ]
