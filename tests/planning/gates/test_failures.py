import pytest

from rollout.model.states import PauseCause, PodStep
from rollout.planning import actions
from rollout.planning.decide.decide import decide
from rollout.planning.gates.failures import Evidence, budget_alarm, nearest_rank

from fleets import opening, pods, policy

HOUR = 3600


def finish(pod, minutes=20, step=PodStep.UPGRADED, failed=0, wave=2):
    pod.step, pod.wave, pod.out_at, pod.back_at = step, wave, 0, minutes * 60
    pod.attempted_devices, pod.failed_devices = 27, failed


def failure(fleet):
    evidence = Evidence(len(fleet), 2 * HOUR)
    for pod in fleet.values():
        evidence.record(pod)
    return evidence.failure(policy())


def test_nearest_rank():
    assert nearest_rank(range(1, 11), 90) == 9
    assert nearest_rank(range(1, 12), 90) == 10
    assert nearest_rank([5], 90) == 5


@pytest.mark.parametrize(
    ("judged", "late", "planned", "stops"),
    [(2, 2, 1000, False), (3, 3, 1000, True), (4, 3, 1000, True), (5, 3, 1000, False),
     (90, 10, 100, False), (95, 11, 100, True), (100_000, 5_000, 100_000, False)],
)  # fmt: skip
def test_the_early_stop(judged, late, planned, stops):
    assert budget_alarm(judged, late, planned) is stops


def test_one_quarantine_fails_the_first_wave_and_two_fail_a_later_one():
    fleet = pods(20)
    finish(fleet["p0"], step=PodStep.QUARANTINED, wave=1)
    assert "first wave" in failure(fleet)
    fleet["p0"].wave = 2
    assert failure(fleet) is None
    finish(fleet["p1"], step=PodStep.QUARANTINED)
    assert "2 of 2 pods attempted were quarantined, and limits.failed_pods allows 1" in failure(
        fleet
    )


def test_spare_trays_dont_hide_a_bundle_that_kills_two_in_a_pod():
    fleet = pods(20)
    finish(fleet["p0"], step=PodStep.DEGRADED, failed=1)
    assert failure(fleet) is None
    fleet["p0"].failed_devices = 2
    assert "limits.failed_devices allows 1" in failure(fleet)
    fleet["p0"].accepted = True
    assert failure(fleet) is None


def test_a_pod_is_late_as_soon_as_its_clock_passes_the_budget():
    rules = policy(waves=["100%"], limits={"pods_out": 1})
    state = opening(pods(5), [], rules)
    for pod in state.pods.values():
        pod.step = PodStep.READY
    state.pods["p0"].step, state.pods["p0"].out_at = PodStep.OUT, 0
    punctual = decide(state, rules, 2 * HOUR)
    assert punctual.actions == []
    (pause,) = decide(state, rules, punctual.wake_at).actions
    assert "the P90 budget of 2h is breached" in pause.reason


def test_a_waves_gate_needs_the_p90_so_far_within_budget():
    rules = policy(waves=[5, "100%"])
    state = opening(pods(100), [], rules)
    for number in range(5):
        finish(state.pods[f"p{number}"], wave=1)
    assert isinstance(decide(state, rules, 3 * HOUR).actions[0], actions.PassGate)
    finish(state.pods["p0"], minutes=121, wave=1)
    (pause,) = decide(state, rules, 3 * HOUR).actions
    assert (pause.cause, "1 of 5 pods late" in pause.reason) == (PauseCause.BUDGET, True)


def test_a_gate_with_no_result_does_not_pass():
    state = opening(pods(5), [], policy())
    state.pods["p0"].step = PodStep.BLOCKED
    (pause,) = decide(state, policy(), HOUR).actions
    assert "untested" in pause.reason
