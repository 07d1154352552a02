"""Gates that wait: for interruptions, for probes and for approval. And waves on a schedule."""

import json
import sys
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest
from aiohttp import web

from fleets import job
from sites import ONE_TRAY, PATIENT, states, until, web_server

pytestmark = pytest.mark.slow

BUSY = [job(f"j{n}", f"pod-0{n}") for n in range(2, 5)]


def report(site, pod, number):
    lines = [
        {"id": f"{pod}-{n}", "time": datetime.now(UTC).isoformat(), "pod": pod}
        for n in range(number)
    ]
    (site.path / "seen.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert site.ok("interruptions", "import", site.path / "seen.jsonl")["imported"] == number


def gate(site, rollout_id):
    return next(reversed(site.ok("status", rollout_id)["gates"]), {"verdict": None, "reason": ""})


def test_the_canary_is_loaded_and_held_until_a_rise_is_ruled_out_and_is_watched_afterwards(
    make_site,
):
    site = make_site(4, BUSY, profile=ONE_TRAY).load().serve()
    settings = {"canary": {"rule_out": 10, "max_soak": "99d"}, "approve_after": [2]}
    plan = site.plan(waves=[1, 2, "100%"], **settings)
    assert (plan["canary"]["running_gpus"], plan["rollback"]["possible"]) == (4, False)
    rollout = site.ok("start", plan["id"], "--yes")["id"]
    until(lambda: gate(site, rollout)["verdict"] == "inconclusive")
    until(lambda: site.ok("status", rollout)["canary"]["canary_gpu_hours"])

    report(site, "pod-04", 2)
    waiting = site.wait(rollout)
    assert (waiting.code, waiting.json["pause_cause"], waiting.json["wave"]) == (3, "approval", 2)
    assert "rules out a 10-fold rise" in waiting.json["gates"][1]["reason"]
    assert "rollout approve" in site("resume", rollout, "--yes").err

    report(site, "pod-01", 30)
    until(lambda: gate(site, rollout)["verdict"] == "fail")
    assert site("approve", rollout).code == 2
    assert site("resume", rollout, "--yes", "--wait").code == 3
    assert site("approve", rollout, "--wait").code == 0
    site.assert_clean()


def test_a_probe_with_no_data_holds_the_gate_and_one_that_fails_stops_the_rollout(make_site):
    series, queries = [], []

    async def prometheus(request):
        queries.append((await request.post())["query"])
        return web.json_response({"data": {"resultType": "vector", "result": series}})

    site = make_site(3, profile=ONE_TRAY).load().serve()
    url = site.enter_context(web_server(prometheus))
    second_wave_fails = "import sys; print(sys.argv[1], 'is slow'); sys.exit(sys.argv[2] == '2')"
    probes = [
        {"name": "xid", "prometheus": url, "query": 'xid{pod=~"$pods"}', "max": 0},
        {"name": "nccl", "command": [sys.executable, "-c", second_wave_fails, "{pods}", "{wave}"]},
    ]
    result = site.roll_out(waves=[1, 2, "100%"], canary={"probes": probes, "max_soak": "30m"})
    rollout = result.json["id"]
    assert (result.code, result.json["pause_cause"]) == (3, "approval")
    assert "xid has no answer: the query gave no data" in result.json["reason"]
    assert (queries[0], site.standing()) == ('xid{pod=~"pod-01"}', "candidate")

    series.append({"metric": {"pod": "pod-01"}, "value": [0, "0"]})
    failed = site("approve", rollout, "--yes", "--wait", "--json")
    assert "nccl failed: it exited with 1: pod-01,pod-02 is slow" in failed.json["reason"]
    assert site("resume", rollout, "--yes", "--wait").code == 0
    assert "nccl: waived" in site.ok("status", rollout)["gates"][-2]["reason"]
    site.assert_clean()


def test_a_gate_does_not_pass_while_interruptions_cannot_be_read(make_site):
    site = make_site(2, profile=ONE_TRAY).load()
    site.emulated.interruptions.answers = False
    rollout = site.serve().start(waves=[1, "100%"], canary={"soak": "1m", "max_soak": "99d"})
    until(lambda: "interruptions can't be read" in gate(site, rollout)["reason"])
    site.emulated.interruptions.answers = True
    assert site.wait(rollout).code == 0


def test_a_schedule_bans_a_bad_candidate_promotes_a_good_one_and_then_has_nothing_to_do(make_site):
    site = make_site(4, BUSY, profile=ONE_TRAY + PATIENT).load_both().serve()
    fails_once = (
        "import os, sys; had = os.path.exists('tried'); open('tried', 'w'); sys.exit(not had)"
    )
    probe = {"name": "burn", "command": [sys.executable, "-c", fails_once]}
    policy = site.policy(waves=[1, "100%"], canary={"probes": [probe]})
    when = ("--cron", "30 9 29 2 *", "--timezone", "America/New_York")
    made = site.ok("schedule", "create", "leap", *when, "--policy", policy)
    assert made["next_runs"][0].endswith("-02-29T14:30:00+00:00")
    assert "five fields" in site("schedule", "create", "bad", "--cron", "61 * * * *").err
    assert "never comes" in site("schedule", "create", "bad", "--cron", "0 0 31 2 *").err

    failed = site("schedule", "trigger", "leap", "--wait", "--json")
    assert (failed.code, states(failed), site.standing()) == (
        1,
        {"pod-01": "rolled_back"},
        "banned",
    )
    site.assert_as_it_was()
    assert "no candidate" in site.ok("schedule", "trigger", "leap", "--wait")["last_outcome"]

    site.ok("bundle", "ban", "--lift", site.files.bundle_name)
    with ExitStack() as held:  # until the second trigger has said what it found
        held.enter_context(site.restarts_held())
        site.ok("schedule", "trigger", "leap")
        until(lambda: len(site.ok("list")["rollouts"]) == 3)
        passed = site("schedule", "trigger", "leap", "--wait", "--json", on_err=held.close)
    assert "still under way" in passed.err
    assert (passed.code, states(passed), site.standing()) == (0, {"pod-01": "upgraded"}, "promoted")
    site.assert_clean(site.devices_of("pod-02", "pod-03", "pod-04"), held=[])
    listed = site.ok("schedule", "list")["schedules"][0]["last_outcome"]
    assert "was promoted" in listed
    assert "too little to rule out a rise" in listed

    assert site.ok("schedule", "pause", "leap")["paused"]
    assert not site.ok("schedule", "resume", "leap")["paused"]
    site.ok("schedule", "delete", "leap")
    site.ok("schedule", "create", "often", "--cron", "* * * * * * *")
    ran = until(lambda: site.ok("schedule", "list")["schedules"][0]["last_outcome"])
    assert (ran, len(site.ok("list")["rollouts"])) == (
        "nothing was tried: there is no candidate to try",
        3,
    )


def test_a_scheduled_canary_needs_a_way_back_and_evidence_to_move_the_target(make_site):
    site = make_site(4, BUSY, profile=ONE_TRAY).load().serve()
    policy = site.policy(waves=[1], approve_after=[1], canary={"rule_out": 10, "max_soak": "99d"})
    site.ok("schedule", "create", "s", "--cron", "0 0 29 2 *", "--policy", policy, "--move-target")
    assert "could not be rolled back" in site("schedule", "trigger", "s", "--wait").err
    assert site.ok("list")["rollouts"] == []

    site.load_both().ok("schedule", "trigger", "s")
    rollout = until(lambda: site.ok("list")["rollouts"])[0]["id"]
    until(lambda: (site.status(rollout)["canary"] or {}).get("canary_gpu_hours"))
    report(site, "pod-04", 2)
    assert site.wait(rollout).json["pause_cause"] == "approval"
    assert site.ok("target", "list")["targets"] == []
    assert site("approve", rollout, "--wait").code == 0
    (target,) = site.ok("target", "list")["targets"]
    assert (target["bundle"], target["by"]) == (site.files.bundle_name, "schedule s")
    assert "rules out a" in target["reason"]


def test_a_scheduled_canary_that_is_approved_without_its_evidence_promotes_nothing(make_site):
    site = make_site(1, profile=ONE_TRAY).load_both().serve()
    policy = site.policy(canary={"rule_out": 10, "max_soak": "1m"})
    site.ok("schedule", "create", "s", "--cron", "0 0 29 2 *", "--policy", policy, "--move-target")
    rollout = site("schedule", "trigger", "s", "--wait", "--json").json["id"]
    assert site("approve", rollout, "--yes", "--wait").code == 0
    assert (site.standing(), site.ok("target", "list")["targets"]) == ("candidate", [])
    assert "was not promoted" in site.ok("schedule", "list")["schedules"][0]["last_outcome"]
