"""Generate interruptions of the emulated jobs. They are only reported, and stop no job."""

import random
from datetime import UTC, datetime, timedelta

from rollout.emulator.faults import BadBundle
from rollout.emulator.hardware import Pod, World

# This is the rate in the reference scenarios.
USUAL_GPU_HOURS_BETWEEN = 50_000.0
# A bad bundle multiplies the rate by this, which is the largest ratio that the canary tests for.
_REGRESSION = 10


class Interruptions:
    """This is a Poisson process on the busy GPUs.

    It draws at the worst rate, and thins the draws.
    """

    def __init__(self, world: World, pods: list[Pod], speed: float) -> None:
        self._world = world
        self._trays = [tray for pod in pods for tray in pod.trays]
        self._widest = max(tray.pod.platform.gpus_per_tray for tray in self._trays)
        self._speed = speed
        self._random = random.Random(f"{world.seed}/interruptions")
        self._began = datetime.now(UTC) - timedelta(seconds=world.timeline.now / speed)
        self.reported: list[tuple[datetime, str, str]] = []  # when, the pod and the node
        self.answers = True

    def begin(self, gpu_hours_between: float) -> None:
        an_hour = len(self._trays) * self._widest * _REGRESSION / gpu_hours_between

        def candidate() -> None:
            self._consider()
            self.begin(gpu_hours_between)

        self._world.timeline.after(self._random.expovariate(an_hour / 3600), candidate)

    def _consider(self) -> None:
        tray = self._random.choice(self._trays)
        chance = tray.pod.platform.gpus_per_tray / self._widest
        chance /= 1 if tray.runs_bad_bundle(BadBundle.INTERRUPTS) else _REGRESSION
        if self._random.random() < chance and self._world.workload.has_job(tray.name):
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
