"""The few words at the top of a live page."""

from datetime import UTC, datetime
from types import SimpleNamespace
from typing import get_args

import pytest

from rollout.model.documents.fleet import Attention, AttentionKind, FleetStatus
from rollout.model.states import PauseCause, RolloutState
from rollout.model.status import PodStatus, Status
from rollout.report.html.verdicts import Verdict, fleet_verdict, rollout_verdict


def fleet(*kinds, pods=16):
    items = [Attention(kind=kind, subjects=["a", "b"], what="", command="") for kind in kinds]
    counts = {"pods": pods, "devices": SimpleNamespace(total=pods * 27)}
    return FleetStatus.model_construct(at=datetime.now(UTC), attention=items, **counts)


def status(state="running", pod="upgraded", failed=None, **more):
    pods = {"p": PodStatus.model_construct(state=pod, failed_devices=failed or {})}
    usual = {"pause_cause": None, "aborting": False}
    return Status.model_construct(state=RolloutState(state), pods=pods, **usual | more)


@pytest.mark.parametrize("kind", get_args(AttentionKind))
def test_every_kind_of_attention_asks_for_a_person(kind):
    assert fleet_verdict(fleet(kind)).headline.startswith("Needs a person: ")


def test_what_is_urgent_comes_before_what_can_wait():
    assert fleet_verdict(fleet("approval", "quarantined", "held")) == Verdict(
        "urgent", "Needs a person: 2 pods quarantined, and 2 other things"
    )
    assert fleet_verdict(fleet("approval")).level == "notice"
    assert fleet_verdict(fleet()) == Verdict("well", "Nothing needs a person")
    assert fleet_verdict(fleet(pods=0)).level == "neutral"


@pytest.mark.parametrize(
    ("given", "level", "words"),
    [
        (status(), "well", "needs nobody"),
        (status("complete"), "well", "Complete"),
        (status("rolled_back"), "neutral", "rolled back"),
        (status(aborting=True), "neutral", "Being aborted"),
        (status(stalled="no worker is running"), "urgent", "stalled"),
        (status(site_fault="no BMC answers"), "urgent", "site fault"),
        (status(next=["rollout recover"]), "urgent", "restored"),
        (status("paused", pause_cause=PauseCause.HALT), "urgent", "halted"),
        (status("paused", pause_cause=PauseCause.APPROVAL), "notice", "approval"),
        (status("paused", "quarantined", pause_cause=PauseCause.APPROVAL), "urgent", "quarantined"),
        (status("partial", "degraded", {"d": "dead"}), "notice", "1 device left behind"),
        (status("partial", "blocked", {"d": "dead"}), "notice", "1 pod blocked"),
    ],
)
def test_a_rollout(given, level, words):
    verdict = rollout_verdict(given)
    assert (verdict.level, words in verdict.headline) == (level, True)
