"""Each rule is broken on purpose, in the planner or in a device's record, and the audit says so."""

from datetime import datetime
from importlib import import_module
from types import SimpleNamespace

import pytest

from rollout.model.events import event
from rollout.model.states import PodStep
from rollout.planning import actions
from rollout.planning.audit.audit import AuditInput, Rule, audit
from rollout.planning.decide import moves, restarts
from rollout.planning.decide.context import DecisionContext, Spares
from rollout.planning.decide.rate_limits import Pacing

from fleets import PLATFORMS, job, pods, policy
from playing import play

# The package exports the function `decide`, which hides the module of that name.
decide = import_module("rollout.planning.decide.decide")


def also(step):
    """Have each decision take one more step."""
    usual = decide.lift_unneeded_holds
    return decide, "lift_unneeded_holds", lambda context: (usual(context), step(context))


def take_out_busy_pods(context):
    for pod in context.index.in_order(context.index.at[PodStep.READY].values()):
        if pod.name not in context.going_out:
            context.take_out(pod)


def lift_holds_of_pods_that_are_out(context):
    if context.going_out:
        context.do(actions.Unreserve(min(context.going_out)))


def forget_the_replica(context, move, promised):
    context.do(actions.EndMove(move.id, running=False))


def stop_with_nowhere_to_go(context, group, progress, supply):
    return [moves.Choice(group, moves.MoveKind.SWAP, progress.due, [])]


def stage_everything(context):
    for name in context.index.at[PodStep.PENDING]:
        context.do(actions.Prepare(name))


SABOTAGE = {
    Rule.NO_WORK_UNDER_A_JOB: also(take_out_busy_pods),
    Rule.REPLICAS_DOWN: (DecisionContext, "may_stop", lambda *_: True),
    Rule.DESTINATION_FIRST: (moves, "_choose", stop_with_nowhere_to_go),
    Rule.SPARE_RESERVE: (Spares, "above_reserve", 99),
    Rule.PODS_OUT: (DecisionContext, "slots_lacking", lambda *_: None),
    Rule.ONE_CLAIM: (decide, "prepare_pods", stage_everything),
    Rule.OWN_HOLDS_ONLY: also(lift_holds_of_pods_that_are_out),
    Rule.ALWAYS_RESTART: (restarts, "_start_again", forget_the_replica),
    "windows": (Pacing, "window", lambda *_: None),
    "limits.power_mw_per_minute": (Pacing, "ramp", lambda *_: None),
    "limits.pods_staging": (decide, "prepare_pods", stage_everything),
}


def rules_broken():
    jobs = [job("gang", "p4"), job("big", "p5", "p6", "p7", min_replicas=2)]
    run = play(
        pods(12),
        jobs,
        audited=False,
        waves=[1, "100%"],
        windows=[{"from": "13:00", "to": "23:00"}],
        training={"spare_reserve": 3},
        limits={"pods_out": 3, "pods_staging": 11, "power_mw_per_minute": 0.3},
    )
    return {violation.rule for violation in run.violations()}


def test_left_alone_the_planner_breaks_none():
    assert rules_broken() == set()


@pytest.mark.parametrize("rule", SABOTAGE)
def test_a_planner_that_breaks_a_rule_is_caught(monkeypatch, rule):
    monkeypatch.setattr(*SABOTAGE[rule])
    assert rule in rules_broken()


def test_too_many_pods_closed_at_once_are_caught():
    jobs = [job(f"j{n}", f"p{n}", movable=False, ends_in="1h") for n in range(3)]
    run = play(pods(3), jobs, waves=["100%"], limits={"pods_closing": 3, "pods_staging": 3})
    run.policy = policy(limits={"pods_closing": 2, "pods_staging": 3, "pods_out": 3})
    assert [violation.rule for violation in run.violations()] == ["limits.pods_closing"]


def entry(name, **details):
    return {"event": name, "pod": "p0"} | details


def sent(does):
    return entry("device_action", device="tray", does=does, action=does)


SEEN = {"job": "j", "replica": "r0", "shares": False, "movable": True, "spare_replicas": 0}
RUNNING = entry("replica_seen", **SEEN, state="running", pods=["p0"], unchanged_at=0)
BOUND = entry("bound", scheduler="slurm")
STOP = entry("replica_stop", **SEEN, promised=[], inherited=True)
LEFT = entry("replica_seen", **SEEN, state="stopped", pods=[], unchanged_at=0)
RECHECKED = entry("pod_rechecked", usable=True)
GOOD = SimpleNamespace(
    held=entry("pod_seen", marks=["held", "reserved"]),
    out=entry("pod_out"),
    drained=entry("pod_drained", devices=["tray"], held_by_others=[]),
    off=sent("power_off"),
    on=sent("power_on"),
    verified=entry("devices_verified", devices=["tray"]),
    back=entry("pod_back", trays=16, switches=9),
    released=entry("pod_released", nodes=["node"]),
)


@pytest.mark.parametrize(
    ("rules", "changes"),
    [
        ([], {}),
        (["1"], {"held": []}),
        (["1", "1"], {"drained": []}),
        (["1"], {"back": [GOOD.back, sent("change")]}),
        (["1"], {"off": [
            RUNNING,
            entry("replica_seen", **SEEN, state="gone", pods=[], unchanged_at=99),
        ]}),
        (["1"], {"off": [RUNNING | {"unchanged_at": 3}]}),
        (["1"], {
            "drained": [RUNNING, GOOD.drained],
            "released": [entry("ended")],
        }),
        (["6"], {"held": [entry("pod_seen", marks=["reserved", "taken_elsewhere"])]}),
        (["6"], {"out": [entry("paused"), GOOD.out]}),
        (["7"], {"verified": []}),
        (["9"], {"off": [entry("device_found_off", device="tray")]}),
        (["9"], {"off": [GOOD.off, entry("device_failed", device="tray", reason="it leaks")]}),
        (["1", "9"], {"drained": [entry("pod_drained", devices=[], held_by_others=["tray"])]}),
        (["10"], {"out": [entry("scheduler_unreadable"), GOOD.out]}),
        (["10"], {"back": [entry("pod_back", trays=18, switches=8)]}),
        (["10"], {"back": [entry("pod_back", trays=15, switches=9)]}),
        (["10"], {"out": [entry("site_fault", reason="no worker"), GOOD.out]}),
        ([], {"out": [BOUND, RUNNING, RECHECKED, STOP, GOOD.out, LEFT]}),
        ([], {"out": [RUNNING, STOP, GOOD.out, LEFT]}),  # recorded by an earlier version
        (["11"], {"out": [BOUND, RUNNING, STOP, GOOD.out, LEFT]}),
        (["11"], {"out": [BOUND, RUNNING, RECHECKED | {"usable": False}, STOP, GOOD.out, LEFT]}),
        (["11"], {"out": [
            BOUND, RUNNING, RECHECKED, entry("paused"), entry("resumed"), STOP, GOOD.out, LEFT,
        ]}),
        (["12"], {"off": [BOUND, GOOD.off], "on": [entry("device_found_off", device="tray")]}),
        (["13"], {"out": [BOUND, entry("scheduler_seen", scheduler="none"), GOOD.out]}),
        ([], {"out": [entry("paused"), entry("resumed", revision=1), GOOD.out]}),
        (["14"], {"held": [GOOD.held, entry("paused"), entry("resumed", revision=0)]}),
    ],
)  # fmt: skip
def test_a_record_that_breaks_a_rule_is_caught(rules, changes):
    story = [each for step, good in vars(GOOD).items() for each in changes.get(step, [good])]
    events = [event(t, each["event"]) | each for t, each in enumerate(story)]
    ground = AuditInput(
        policy(), PLATFORMS, {"p0": ("f1", "clemente")}, {"p0": 1}, {}, device_of={"node": "tray"}
    )
    assert [violation.rule for violation in audit(events, ground)] == rules


@pytest.mark.parametrize(
    ("began", "rules"),
    [
        ("2027-11-07T06:10Z", []),
        ("2027-11-07T09:50Z", ["windows"]),
        ("2027-11-07T05:10Z", ["windows"]),
    ],
)
def test_work_must_begin_in_a_window_and_be_forecast_to_end_in_it(began, rules):
    window = {"from": "01:30", "to": "05:00", "timezone": "America/New_York"}
    began = datetime.fromisoformat(began).timestamp()
    place = {"p0": ("f1", "clemente")}, {"p0": 1}, {}
    ground = AuditInput(policy(windows=[window]), PLATFORMS, *place, began, p90={"clemente": 1200})
    events = [{"t": 0} | each for each in (GOOD.held, GOOD.out)]
    assert [violation.rule for violation in audit(events, ground)] == rules
