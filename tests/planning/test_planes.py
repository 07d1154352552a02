"""Which planes count as impaired, and whether the audit notices each broken rule for switches."""

import pytest

from rollout.model.events import event
from rollout.model.policy import Ethernet
from rollout.planning.audit.switches import SwitchAuditor
from rollout.planning.planes import SpineHealth, impaired_planes, why_not_plane


def spine(plane, up=(64, 32), most=None, problem=None):
    return SpineHealth(f"s{plane}", plane, problem, up, most or up)


@pytest.mark.parametrize(
    ("second", "links_down", "impaired"),
    [
        ([spine("b")], 0, {}),
        ([spine("b", problem="is drained")], "5%", {"b": "sb is drained"}),
        ([spine("b", (64, 31), (64, 32))], 0, {"b": "it has 31 of 32 BGP sessions up, as on sb"}),
        ([spine("b", (63, 32))], 0, {"b": "it has 63 of 64 links up"}),  # since before any scan
        ([spine("b", (63, 32))], 1, {}),
        ([spine("b", (8, 8)), spine("b", (8, 8))], 0, {}),  # it is built differently
    ],
)
def test_a_plane_is_judged_by_its_past_and_by_its_equals(second, links_down, impaired):
    allowed = Ethernet(links_down=links_down).links_down
    assert impaired_planes([spine("a"), *second], allowed) == impaired


def test_only_the_impaired_plane_may_go_and_never_the_last():
    assert why_not_plane("a", "abc", {"a": "x"}) is None
    assert why_not_plane("a", "abc", {"a": "x", "b": "y"}) == "plane b is impaired: y"
    assert "no other plane" in why_not_plane("a", "a", {})


def sent(action, switch="s1", **place):
    return event(
        0, "switch_action", switch=switch, action=action, fabric="f", **place or {"plane": "1"}
    )


def surveyed(plane="1", impaired=()):
    return event(0, "plane_surveyed", fabric="f", plane=plane, impaired=list(impaired))


DRAINED = [surveyed(), sent("drain")]
RESTARTED = [*DRAINED, event(0, "switch_empty", switch="s1"), sent("restart")]
FAILED = [*RESTARTED, event(0, "switch_quarantined", switch="s1")]


@pytest.mark.parametrize(
    ("events", "rules"),
    [
        ([*RESTARTED, event(0, "switch_verified", switch="s1"), sent("undrain")], []),
        ([sent("restart", pods=["out"])], []),
        ([sent("restart", pods=["out", "busy"])], ["15"]),
        ([sent("drain")], ["16"]),
        ([surveyed(impaired="2"), sent("drain")], ["16"]),
        ([*DRAINED, surveyed("2"), sent("drain", "s2", plane="2")], ["16"]),
        ([*DRAINED, sent("restart")], ["17"]),
        ([*RESTARTED, sent("undrain")], ["17"]),
        ([sent("undrain")], ["17"]),
        ([*FAILED, sent("undrain")], ["17"]),
        ([*FAILED, surveyed(impaired="2"), sent("drain")], ["16"]),
        (
            [
                *FAILED,
                event(0, "switch_out_already", switch="s1"),
                surveyed("1", "2"),
                sent("drain"),
            ],
            [],
        ),
    ],
)
def test_the_audit_names_each_broken_rule(events, rules):
    auditor = SwitchAuditor()
    assert [rule for each in events for rule, _ in auditor.check(each, {"out"})] == rules
