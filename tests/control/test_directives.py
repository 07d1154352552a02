"""Targets, pins, freezes and the site's policy, as the commands and plans see them."""

from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
import yaml
from upgrade_paths import add_bundle

from rollout.control.plans.site_policy import policy_for
from rollout.model.policy import Policy

from sites import ONE_TRAY

OLD, NEW, FIX = "emulated-2026.09", "emulated-2026.12", "emulated-2026.09-bmc-fix"
NIGHTS = [{"from": "22:00", "to": "06:00"}]


@pytest.fixture
def site(make_site):
    site = make_site(3, profile=ONE_TRAY).load_both()
    site.ok("bundle", "add", site.files.fix)
    return site


def planned(plan):
    return sorted(pod for wave in plan["waves"] for pod in wave["pods"])


def in_three_days():
    later = datetime.now(UTC) + timedelta(days=3)
    return mock.patch("rollout.inventory.directives.utc_now", return_value=later)


def targets(site):
    return [(each["bundle"], each["pods"]) for each in site.ok("target", "list")["targets"]]


def test_the_last_target_wins_and_a_fix_goes_on_top(site):
    site.ok("target", "set", OLD, "--select", "pod=pod-01")
    site.ok("target", "set", NEW, "--select", "pod!=pod-03", "--reason", "CHG-1")
    site.ok("target", "set", FIX, "--select", "pod=pod-02")
    assert targets(site) == [(OLD, []), (NEW, ["pod-01", "pod-02"]), (FIX, ["pod-02"])]
    site.ok("target", "clear", NEW)
    assert targets(site) == [(OLD, ["pod-01"]), (FIX, ["pod-02"])]
    past = site.ok("target", "list", "--all")["targets"][1]
    assert (past["state"], past["reason"]) == ("lifted", "CHG-1")
    assert past["by"] == past["lifted_by"] == site.ok("log")["commands"][-1]["by"]


def test_a_target_replaces_one_with_the_same_selectors_unless_it_expires(site):
    site.ok("target", "set", OLD)
    site.ok("target", "set", NEW)
    site.ok("target", "set", OLD, "--until", "2d")
    assert [bundle for bundle, pods in targets(site) if pods] == [OLD]
    with in_three_days():
        assert [bundle for bundle, _ in targets(site)] == [NEW]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["target", "set", "emulated-2026.21"], "Did you mean"),
        (["target", "set", NEW, "--select", "device=pod-01-c01"], "whole pods"),
        (["target", "set", NEW, "--select", "pod!=pod-09"], "pod!=pod-09 matches nothing"),
        (["target", "clear"], "Name the target"),
        (["pin", "add"], "--select"),
        (["pin", "add", "--select", "pod=pod-01", "--until", "2001-01-01"], "has passed"),
        (["pin", "add", "--select", "pod=pod-01", "--until", "soon"], "--until"),
        (["pin", "lift", "7"], "No pin in force matches '7'"),
        (["freeze", "add", "x", "--from", "3d", "--until", "2d"], "not before --until"),
        (["freeze", "lift", "x"], "No freeze"),
        (["schedule", "create", "s", "--cron", "0 0 * * *", "--move-target"], "rule_out"),
    ],
)
def test_a_wrong_request_is_refused_and_leaves_no_record(site, words, message):
    logged = site.ok("log")
    refused = site(*words)
    assert refused.code == 2
    assert message in refused.err
    assert site.ok("log") == logged


def test_a_banned_bundle_cannot_be_a_target(site):
    site.ok("bundle", "ban", NEW)
    assert "is banned" in site("target", "set", NEW).err


def test_no_plan_takes_a_pinned_pod_until_the_pin_ends(site):
    site.ok("pin", "add", "--select", "pod=pod-02", "--until", "2d", "--reason", "a benchmark")
    plan = site.plan()
    assert planned(plan) == ["pod-01", "pod-03"]
    assert [each["pod"] for each in plan["blocked"]] == ["pod-02"]
    assert "a benchmark" in plan["blocked"][0]["reason"]
    with in_three_days():
        assert site.ok("pin", "list")["pins"] == []
    site.ok("pin", "lift", "--select", "pod=pod-02")
    assert len(planned(site.plan())) == 3


def test_a_plan_names_a_halt_and_a_freeze_and_start_refuses_the_freeze(site):
    site.ok("freeze", "add", "later", "--from", "5d", "--until", "6d")
    site.ok("freeze", "add", "launch", "--until", "2d", "--select", "pod=pod-01")
    site.ok("halt", "--reason", "a leak")
    plan = site.plan()
    for words in ("a leak", "freeze launch covers 1 pod", "freeze later covers 3 pods"):
        assert any(words in warning for warning in plan["warnings"])
    refused = site("start", plan["id"], "--yes")
    assert refused.code == 2
    assert "pod-01, since it is in the freeze launch" in refused.err
    assert "needs a --reason" in site("start", plan["id"], "--yes", "--override-freeze").err


def test_a_lone_device_can_be_planned_only_for_a_fix(make_site):
    site = make_site(2).load_both()
    site.ok("bundle", "add", site.files.fix)
    assert planned(site.plan("--select", "pod!=pod-01")) == ["pod-02"]
    one = ("--select", "device=pod-01-c02")
    assert "Only a fix" in site("plan", NEW, *one).err
    plan = site.plan(*one, bundle=FIX, reset_controllers_while_running=True)
    assert plan["devices"] == {"pod-01": ["pod-01-c02"]}


def test_the_sites_policy_is_the_default_and_a_plan_cannot_drop_its_approvals(site):
    before = site.plan()
    rules = {"waves": [1, "100%"], "approve_after": [1], "windows": NIGHTS}
    (site.path / "default.yaml").write_text(yaml.safe_dump(rules))
    site.configure(policy="default.yaml")
    for plan in (site.ok("plan", NEW), site.plan(waves=["100%"])):
        assert [len(wave["pods"]) for wave in plan["waves"]] == [1, 2]
        assert plan["approve_after"] == [1]
    assert "lacks the site's windows" in site("start", before["id"], "--yes").err
    (site.path / "default.yaml").unlink()
    assert "site.yaml: policy:" in site("plan", NEW).err


def test_work_must_fit_both_the_plans_windows_and_the_sites():
    site, noon = Policy(windows=NIGHTS), datetime(2027, 1, 4, 12, tzinfo=UTC).timestamp()

    def hours_until(**own):
        start = policy_for(Policy(**own), site, ["p"]).next_start(noon, 3600)
        return start and (start - noon) / 3600

    assert hours_until() == 10
    assert hours_until(windows=[{"from": "00:00", "to": "24:00"}]) == 10
    assert hours_until(windows=[{"from": "02:00", "to": "14:00"}]) == 14
    assert hours_until(windows=[{"from": "09:00", "to": "17:00"}]) is None


def test_a_plans_own_approvals_stay_with_their_waves():
    site = Policy(waves=[1, "10%", "100%"], approve_after=[2])
    merged = policy_for(Policy(waves=["50%", "100%"], approve_after=[1]), site, range(100))
    assert list(map(str, merged.waves)) == ["1", "10%", "50%", "100%"]
    assert merged.approve_after == [2, 3]


def test_an_approval_never_slips_behind_a_larger_wave_when_one_is_dropped(site):
    plan = site.plan(waves=[1, "10%", "100%"], approve_after=[2])
    assert ([len(wave["pods"]) for wave in plan["waves"]], plan["approve_after"]) == ([1, 2], [1])


def test_a_fix_stays_a_target_until_a_bundle_has_something_newer(site):
    site.ok("target", "set", FIX)
    site.ok("target", "set", NEW)
    assert [bundle for bundle, pods in targets(site) if pods] == [FIX, NEW]
    site.ok("target", "set", add_bundle(site, "spring", 3))
    assert [bundle for bundle, pods in targets(site) if pods] == ["spring"]
