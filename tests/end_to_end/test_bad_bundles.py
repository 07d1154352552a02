"""Each way that a bundle can be bad: where it is stopped, and the fleet's state afterwards."""

import re

import pytest
from aiohttp import web

from rollout.emulator.faults import BadBundle

from fleets import job
from sites import ONE_TRAY, SMALL_PLATFORM, states, until, web_server

pytestmark = pytest.mark.slow

CANARY = {"waves": [1, "100%"]}


def test_one_that_devices_refuse_is_stopped_before_any_drain(make_site):
    site = make_site(3, bad_bundle=BadBundle.REFUSED).load().serve()
    result = site.roll_out(**CANARY)
    assert (result.code, site.standing()) == (3, "banned")
    assert "refused the package" in result.json["reason"]
    assert list(states(result).values()) == ["blocked", "pending", "pending"]
    assert site.events(result.json["id"], "pod_out") == []
    assert (
        site("rollback", result.json["id"], "--yes", "--wait", "--json").json["state"]
        == "rolled_back"
    )
    site.assert_as_it_was()


def test_one_that_kills_switches_is_rolled_back_from_the_canary_and_its_replica_restarted(
    make_site,
):
    heard = []

    async def hook(request):
        heard.append((request.path, await request.json()))
        return web.Response(status=500 if len(heard) == 1 or request.path == "/dead" else 200)

    big = job("big", "pod-01", "pod-02", min_replicas=1)
    site = make_site(2, [big], bad_bundle=BadBundle.KILLS_SWITCHES).load_both()
    url = site.enter_context(web_server(hook))
    slack = {"url": f"{url}/slack", "format": "slack", "events": ["ended"]}
    site.configure(webhooks={"a": {"url": f"{url}/json"}, "b": slack, "c": {"url": f"{url}/dead"}})
    plan = site.serve().plan(**CANARY, on_failure="rollback")
    assert (plan["rollback"]["possible"], plan["rollback"]["to"]) == (True, ["emulated-2026.09"])

    result = site("start", plan["id"], "--yes", "--wait", "--json")
    assert (result.code, result.json["state"], site.standing()) == (1, "rolled_back", "banned")
    assert "first wave was quarantined" in result.json["reason"]
    assert states(result) == {"pod-01": "rolled_back", "pod-02": "pending"}
    assert [e["replica"] for e in site.events(result.json["rollback"], "replica_start")] == ["r0"]
    site.assert_as_it_was()
    assert site.ok("inventory", "drift")["off_baseline"] == []

    def told(path):
        return list({body.get("id"): body for to, body in heard if to == path}.values())

    until(lambda: told("/slack") and told("/json") and told("/json")[-1]["event"] == "ended")
    assert [(each["event"], each.get("verdict")) for each in told("/json")] == [
        ("pod_quarantined", None),
        ("gate", "fail"),
        ("gate", "pass"),
        ("ended", None),
    ]
    assert "has ended (rolled_back)" in told("/slack")[0]["text"]


def test_one_that_kills_two_trays_in_every_pod_cannot_hide_behind_spare_trays(make_site):
    eighteen = SMALL_PLATFORM.replace("9\ngpus_per_tray: 8", "18\ngpus_per_tray: 4")
    site = make_site(2, profile=eighteen, bad_bundle=BadBundle.KILLS_TWO_TRAYS).load_both().serve()
    result = site.roll_out(**CANARY)
    assert (result.code, states(result)) == (3, {"pod-01": "degraded", "pod-02": "pending"})
    assert "2 of 20 devices attempted failed" in result.json["reason"]

    undone = site("rollback", result.json["id"], "--yes", "--wait", "--json")
    dead = ["pod-01-c01", "pod-01-c02"]
    assert (undone.code, states(undone)["pod-01"]) == (1, "rolled_back")
    assert sorted(undone.json["pods"]["pod-01"]["failed_devices"]) == dead
    assert "not fully rolled back: pod-01" in undone.json["reason"]
    assert [hold["node"] for hold in site.ok("holds")["holds"]] == dead
    site.assert_as_it_was(but=dead)


@pytest.mark.timeout(480)  # it takes 200 s at the speed that it needs
def test_one_three_times_as_slow_breaches_the_budget_and_is_resumed_only_with_a_reason(make_site):
    # Three more minutes in the flash phase would shift the blame to it: here, over two seconds.
    site = make_site(2, profile=ONE_TRAY, speed=75, bad_bundle=BadBundle.SLOW).load().serve()
    tight = site.plan(budget={"p90": "5m"})
    assert "--over-budget" in site("start", tight["id"], "--yes").err
    plan = site.plan(**CANARY, budget={"p90": "35m"})
    result = site("start", plan["id"], "--yes", "--wait", "--json")
    assert (result.code, states(result)) == (3, {"pod-01": "upgraded", "pod-02": "pending"})
    blame = r"budget of 35m is breached.*activate phase on small: \d+ min.*waiting for pod-01-c01"
    assert re.search(blame, result.json["reason"])
    assert site.standing() == "banned"

    assert "--reason or a new --budget" in site("resume", plan["id"], "--yes").err
    assert site("resume", plan["id"], "--budget", "100d", typed="n\n").code == 1
    assert site("resume", plan["id"], "--budget", "100d", "--wait", typed="y\n").code == 0
    assert site.standing() == "candidate"
    site.assert_clean()


def test_one_that_raises_interruptions_tenfold_fails_its_soak_and_is_rolled_back(make_site):
    jobs = [job(f"j{n}", f"pod-0{n}") for n in range(2, 9)]
    options = {"bad_bundle": BadBundle.INTERRUPTS, "gpu_hours_between": 20}
    site = make_site(8, jobs, profile=ONE_TRAY, **options).load_both().serve()
    result = site.roll_out(
        **CANARY, on_failure="rollback", canary={"rule_out": 2, "max_soak": "99d"}
    )
    assert (result.code, result.json["canary"]["alarm"]) == (1, True)
    assert "interruptions have risen" in result.json["reason"]
    assert sorted(states(result).values()) == ["pending"] * 7 + ["rolled_back"]
    site.assert_as_it_was()

    report = site.ok("reliability")
    bad = next(rate for rate in report["bundles"] if rate["bundle"] == site.files.bundle_name)
    assert bad["rate_ratio"] > 2
    assert 0.3 < report["rollouts"][0]["goodput"] < 1
    assert "times as many interruptions" in site("reliability").out
