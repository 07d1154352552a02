"""Keeps one draw of the forecast, to chart a real rollout against and estimate its time left."""

from collections import Counter, defaultdict

from rollout.model.events import Event
from rollout.model.plan import Draw, Pace
from rollout.model.states import Phase
from rollout.planning.forecast.forecast import ForecastResult
from rollout.planning.forecast.request import Scenario

POD_RETURNS = ("pod_back", "pod_quarantined", "pod_upgraded")
PAUSE_EVENTS = ("paused", "resumed", "approved", "aborted", "ended")
# The estimate of the time left acts as if this share of the rollout had already run exactly as
# forecast, so that a slow start doesn't dominate it.
_TRUST_IN_FORECAST = 0.25


def keep_draw(scenario: Scenario, result: ForecastResult) -> Draw:
    """Return the draw to store with a plan, with its pace scaled to the forecast's P50."""
    request, events = scenario.request, result.timeline
    drawn = max((event["t"] for event in events), default=0.0)
    end = result.forecast.hours_p50 * 3600
    scale = end / drawn if drawn else 1.0
    needs = {
        name: request.platforms[pod.pool[1]].gpus_needed for name, pod in request.fleet.items()
    }
    return Draw(
        events=events,
        pace=Pace(pods_back=[round(t * scale) for t in returns(events)], end=end),
        training_gpus=sum(
            replica.gpus or sum(needs.get(pod, 0) for pod in replica.pods)
            for job in request.jobs
            for replica in job.replicas
            if replica.pods
        ),
        phase_seconds=_typical_phases(scenario),
    )


def returns(events: list[Event]) -> list[float]:
    """Return the time at which each pod first came back, in order."""
    first: dict[str, float] = {}
    for event in events:
        if event["event"] in POD_RETURNS:
            first.setdefault(event["pod"], event["t"])
    return sorted(first.values())


def pauses(events: list[Event], until: float) -> list[tuple[float, float]]:
    """Return the start and end of each pause. One that is still in force ends at `until`."""
    spans, since = [], None
    for event in events:
        if event["event"] == "paused" and since is None:
            since = event["t"]
        elif event["event"] in PAUSE_EVENTS[1:] and since is not None:
            spans.append((since, event["t"]))
            since = None
    return spans if since is None else [*spans, (since, until)]


def _typical_phases(scenario: Scenario) -> dict[Phase, float]:
    request = scenario.request
    pods = Counter(request.fleet[name].pool[1] for wave in scenario.waves for name in wave)
    seconds: dict[Phase, float] = defaultdict(float)
    for platform, number in pods.items():
        pod, share = scenario.samples[platform].typical, number / pods.total()
        seconds[Phase.STAGE if request.staging else Phase.CHECK] += share * pod.prepare
        seconds[Phase.FLASH] += share * pod.out * pod.flashing
        seconds[Phase.ACTIVATE] += share * pod.out * max(1 - pod.flashing - pod.verifying, 0)
        seconds[Phase.VERIFY] += share * pod.out * pod.verifying
    return {phase: round(each) for phase, each in seconds.items()}


def seconds_left(pace: Pace, share_done: float, running: float, since_last_pod: float) -> float:
    """Estimate the time left, from what the stored draw had left at this point.

    That is scaled by how much slower or faster the real rollout has been.
    """
    marks = [0.0, *pace.pods_back, pace.end]
    done = round(share_done * len(pace.pods_back))
    reached = min(marks[done] + since_last_pod, marks[done + 1])
    assumed = _TRUST_IN_FORECAST * pace.end or 1.0
    return max(pace.end - reached, 0.0) * (running + assumed) / (reached + assumed)
