"""The forecast of `frontier` with interruptions, against an independent simulation of it."""

from benchmarks import scenarios
from benchmarks.harness import Targets
from rollout.planning.plan import make_plan

# By min_replicas and headroom: hours, lost GPU-hours, and more minutes with training stopped.
_INDEPENDENT = {(11, 0): (9.1, 175_000, 92), (10, 1): (8.8, 102_000, 9)}


def main() -> None:
    targets = Targets()
    for (min_replicas, headroom), theirs in _INDEPENDENT.items():
        fleet = scenarios.frontier()
        fleet.jobs[0]["min_replicas"] = min_replicas
        plan, _ = make_plan("reference", fleet.request(training={"headroom": headroom}))
        found = plan.forecast.with_interruptions
        assert found
        ours = {
            "hours": found.hours_p50,
            "lost GPU-hours": found.lost_gpu_hours,
            "minutes stopped": found.minutes_training_stopped,
        }
        for (what, figure), expected in zip(ours.items(), theirs, strict=True):
            name = f"min_replicas {min_replicas}: {what}, {figure:,g} against {expected:,}; % off"
            targets.at_most(name, round(abs(figure / expected - 1) * 100, 1), 20)
    targets.exit()


if __name__ == "__main__":
    main()
