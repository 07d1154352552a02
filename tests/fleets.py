"""Small made-up fleets for the planner."""

from rollout.files.platforms import load_platforms
from rollout.model.bundle import Bundle
from rollout.model.jobs import Job
from rollout.model.policy import Policy
from rollout.model.release import Release
from rollout.planning.forecast.request import Request, Scenario
from rollout.planning.state import PodView

PLATFORMS = load_platforms()
REFERENCE_BUNDLE = Bundle(
    name="next",
    images=[
        {"file": "f", "platforms": list(PLATFORMS), "kind": k, "target": t, "expect": {t: "2"}}
        for k, t in [("compute", "bmc"), ("compute", "hgx"), ("switch", "bmc")]
    ],
)


def pods(count, prefix="p", fabric="f1", platform="clemente"):
    names = [f"{prefix}{n}" for n in range(count)]
    return {name: PodView(name, (fabric, platform)) for name in names}


def job(name, *replicas, movable=True, **settings):
    listed = [{"name": f"r{n}", "pods": on.split()} for n, on in enumerate(replicas)]
    return Job(name=name, movable=movable, replicas=listed, **settings)


def policy(**settings):
    return Policy(**{"canary": {"soak": "0s"}, "stage_while_running": True} | settings)


def request(fleet, jobs, rules):
    return Request(
        "next", Release([REFERENCE_BUNDLE]), rules, PLATFORMS, fleet, list(jobs), list(fleet), {}
    )


def opening(fleet, jobs, rules):
    return Scenario(request(fleet, jobs, rules)).opening_state()
