"""The reference scenarios: a fleet, its jobs, the reference bundle and the reference policy."""

import random
from dataclasses import dataclass
from typing import Any

from rollout.emulator.layout import PodSpec, lay_out
from rollout.files.platforms import load_platforms
from rollout.model.bundle import Bundle
from rollout.model.jobs import Job
from rollout.model.policy import Policy
from rollout.model.release import Release
from rollout.planning.forecast.request import Request
from rollout.planning.state import PodView

POLICY = {"stage_while_running": True, "canary": {"soak": "0s"}}
TARGETS = (("compute", "bmc"), ("compute", "hgx"), ("switch", "bmc"))


@dataclass(frozen=True)
class Fleet:
    pods: list[PodSpec]
    jobs: list[dict[str, Any]]  # as in a jobs file

    def request(self, **policy: object) -> Request:
        platform = self.pods[0].platform
        common = {"file": "image", "platforms": platform.name}
        images = [common | {"kind": k, "target": t, "expect": {t: "2"}} for k, t in TARGETS]
        return Request(
            "reference",
            Release([Bundle.model_validate({"name": "reference", "images": images})]),
            Policy.model_validate(POLICY | policy),
            {platform.name: platform},
            {pod.name: PodView(pod.name, (pod.fabric, platform.name)) for pod in self.pods},
            [Job.model_validate(job) for job in self.jobs],
            [pod.name for pod in self.pods],
            {},
        )


def replicated(jobs: int, fabrics: int, size: int, spares: int, in_a_fabric: int = 2) -> Fleet:
    """Each job has `fabrics` of its own, and can run without one of its replicas."""
    each = in_a_fabric * size + spares
    pods = lay_out(jobs * fabrics * each, [load_platforms()["clemente"]], jobs * fabrics)
    listed = []
    for job in range(jobs):
        halls = range(job * fabrics, (job + 1) * fabrics)
        starts = [hall * each + spares + n * size for hall in halls for n in range(in_a_fabric)]
        replicas = [
            {"name": f"r{number}", "pods": [pod.name for pod in pods[start : start + size]]}
            for number, start in enumerate(starts)
        ]
        settings = {"movable": True, "min_replicas": len(replicas) - 1, "replicas": replicas}
        listed.append({"name": f"pretrain-{job + 1}", **settings})
    return Fleet(pods, listed)


def frontier() -> Fleet:
    return replicated(jobs=1, fabrics=6, size=128, spares=6)


def million() -> Fleet:
    return replicated(jobs=9, fabrics=6, size=128, spares=6)


def tenants() -> Fleet:
    pods, dice = lay_out(288, [load_platforms()["clemente"]]), random.Random(0)
    busy = [pod.name for pod in pods[6:]]
    jobs: list[dict[str, Any]] = []
    while busy:
        size = dice.randint(1, 4)
        replicas = [{"name": "r0", "pods": busy[:size]}]
        jobs.append({"name": f"gang-{len(jobs) + 1}", "movable": True, "replicas": replicas})
        busy = busy[size:]
    return Fleet(pods, jobs)


def campus() -> Fleet:
    """Its jobs come from a queue: see `benchmarks.campus`."""
    return Fleet(lay_out(42, [load_platforms()["gb200-nvl72"]]), [])
