"""The forecast of `frontier` with interruptions, against an independent simulation of it."""

from benchmarks import scenarios
from benchmarks.harness import Targets
from rollout.planning.plan import make_plan

# By min_replicas, headroom and patience: hours, lost GPU-hours, and minutes with training stopped.
_INDEPENDENT = {
    (11, 0, "0s"): (9.1, 175_000, 92),
    (11, 0, "12h"): (15.3, 129_000, 82),
    (11, 0, "24h"): (24.2, 107_000, 76),
    (10, 1, "0s"): (8.8, 102_000, 9),
    (10, 1, "12h"): (15.4, 70_000, 11),
}


def main() -> None:
    targets, lost = Targets(), {}
    for (min_replicas, headroom, patience), theirs in _INDEPENDENT.items():
        fleet = scenarios.frontier()
        fleet.jobs[0]["min_replicas"] = min_replicas
        asked = fleet.request(training={"headroom": headroom, "patience": patience})
        found = make_plan("reference", asked)[0].forecast.with_interruptions
        assert found
        lost[min_replicas, patience] = found.lost_gpu_hours
        ours = {
            "hours": found.hours_p50,
            "lost GPU-hours": found.lost_gpu_hours,
            "minutes stopped": found.minutes_training_stopped,
        }
        for (what, figure), expected in zip(ours.items(), theirs, strict=True):
            name = f"min_replicas {min_replicas}, patience {patience}: {what}, {figure:,g}"
            off = round(abs(figure / expected - 1) * 100, 1)
            targets.at_most(f"{name} against {expected:,}; % off", off, 20)
    saved = 1 - lost[11, "12h"] / lost[11, "0s"]
    targets.at_least("% of the cost that 12h of patience saves", round(saved * 100, 1), 20)
    targets.exit()


if __name__ == "__main__":
    main()
