"""Real rollouts that meet jobs which can't be moved: notices, answers and deadlines."""

import pytest
from aiohttp import web

from fleets import job
from playing import sharing
from sites import ONE_TRAY, states, until, web_server

HOUR = 3600
FOUR_TRAYS = "extends: clemente\ncompute_trays: 4\nswitch_trays: 0\ngpus_needed: 16\n"


def reason(site, rollout_id, pod):
    return site.status(rollout_id)["pods"][pod]["reason"] or ""


def notices(site):
    return site.do(lambda: dict(site.scheduler.notices))


def test_owners_are_told_once_and_their_answers_free_the_pods(make_site):
    jobs = [
        job("train", "pod-02", movable=False, owner="ana"),
        job("shell", "pod-03", movable=False, can_restart=False),
        job("silent", "pod-04", movable=False),
    ]
    heard = []

    async def hear(request):
        heard.append(await request.json())
        return web.Response()

    site = make_site(4, jobs, profile=ONE_TRAY).load()
    with web_server(hear) as url:
        site.configure(webhooks={"owners": {"url": url, "events": ["job_wanted", "job_ended"]}})
        rollout_id = site.serve().start()
        until(lambda: len(notices(site)) == len(heard) == 3)
        assert notices(site)["shell"].endswith("run: rollout job ready shell --end")
        told = next(each for each in heard if each["job"] == "train")
        assert (told["owner"], told["pods"], told["deadline"]) == ("ana", ["pod-02"], None)
        assert told["command"] == "rollout job ready train"
        assert "left open with no end in sight" in reason(site, rollout_id, "pod-04")
        assert "pod-04-c01" not in site.record["holds"]

        site.ok("job", "ready", "train")
        site.ok("job", "ready", "shell", "--end")
        until(
            lambda: (
                list(states(site("status", rollout_id, "--json")).values()).count("upgraded") == 3
            )
        )
        until(lambda: list(notices(site)) == ["silent"] and len(heard) == 4)
    assert (heard[-1]["event"], site.scheduler.ended) == ("job_ended", ["shell"])

    site.do(lambda: site.scheduler.submit(job("shell", "pod-03", movable=False)))
    assert not any(each["ready_to_end"] for each in site.ok("job", "list")["jobs"])
    site.ok("abort", rollout_id, "--yes")
    until(lambda: site.status(rollout_id)["state"] == "aborted" and not notices(site))
    site.assert_clean(["pod-04-c01"], held=[])


@pytest.mark.slow
def test_the_clock_starts_with_the_notice_survives_a_restart_and_a_pause_holds_the_end(make_site):
    jobs = [job("shell", "pod-01", movable=False, can_restart=False, end_after="8h")]
    site = make_site(1, jobs, profile=ONE_TRAY).load().serve()

    def refuse(body):
        raise web.HTTPInternalServerError

    site.scheduler._notice = refuse
    rollout_id = site.start()
    until(lambda: "our notice is not in its record" in reason(site, rollout_id, "pod-01"))
    until(lambda: site.status(rollout_id)["hours"] > 2)
    assert (site.status(rollout_id)["site_fault"], site.events(rollout_id, "job_told")) == (
        None,
        [],
    )

    del site.scheduler._notice
    (told,) = until(lambda: site.events(rollout_id, "job_told"))
    assert "may end it 8h after this notice" in notices(site)["shell"]
    site.ok("pause", rollout_id)
    site.stop_server()
    site.serve()
    until(lambda: site.status(rollout_id)["hours"] > told["t"] / HOUR + 9)
    until(lambda: "not ended, because the rollout is paused" in reason(site, rollout_id, "pod-01"))
    assert site.scheduler.ended == []

    site.ok("resume", rollout_id)
    assert (site.wait(rollout_id).code, site.scheduler.ended) == (0, ["shell"])
    about = [e["event"] for e in site.events(rollout_id) if e["event"].startswith("job_")]
    assert about == ["job_wanted", "job_told", "job_ending", "job_ended", "job_released"]
    site.assert_clean()


@pytest.mark.slow
def test_a_service_without_the_optional_routes_works_as_before(make_site):
    jobs = [job("old", "pod-01", movable=False, end_after="1m")]
    site = make_site(1, jobs, profile=ONE_TRAY).load().serve()
    site.scheduler.lacks = {"/notice", "/end"}
    rollout_id = site.start()
    until(lambda: site.events(rollout_id, "job_wanted"))
    site.ok("job", "ready", "old", "--end")
    until(lambda: "could not be ended" in reason(site, rollout_id, "pod-01"))
    site.do(lambda: site.scheduler.end("old"))
    assert site.wait(rollout_id).code == 0
    assert site.events(rollout_id, "site_fault", "paused", "job_told", "job_ended") == []
    site.assert_clean()


@pytest.mark.slow
def test_a_real_run_closes_as_late_and_blocks_as_the_forecast_says(make_site):
    jobs = [
        sharing("ends", "pod-02", 4, movable=False, ends_in="16h"),
        sharing("endless", "pod-03", 4, movable=False),
    ]
    site = make_site(3, profile=FOUR_TRAYS).load().serve()
    site.do(lambda: [site.scheduler.submit(each) for each in jobs])
    plan = site.plan(max_wait="18h")
    status = site.wait(site.ok("start", plan["id"], "--yes")["id"])
    assert list(states(status).values()) == ["upgraded", "upgraded", "blocked"]
    assert [each["pod"] for each in plan["blocked"]] == ["pod-03"]
    assert [event["pod"] for event in site.events(plan["id"], "pod_closed")] == ["pod-02"]
    assert status.json["lost_gpu_hours"] == pytest.approx(
        plan["forecast"]["lost_gpu_hours"], rel=0.5
    )
    until(lambda: not notices(site))
    site.assert_clean(site.devices_of("pod-03"), held=[])


def test_status_says_why_a_replica_is_not_placed_and_the_rollout_pauses_for_it(make_site):
    site = make_site(2, [job("gang", "pod-02")], profile=ONE_TRAY).load().serve()
    site.scheduler.cannot_place = "QOSMaxGRESPerUser"
    rollout_id = site.start()
    until(lambda: site.status(rollout_id)["state"] == "paused")
    status = site.status(rollout_id)
    assert status["replicas_not_placed"] == {"gang/r0": "QOSMaxGRESPerUser"}
    assert (status["pause_cause"], "(QOSMaxGRESPerUser)" in status["reason"]) == ("stuck", True)
    assert "gang/r0: QOSMaxGRESPerUser" in site("status", rollout_id).out
    site.scheduler.cannot_place = None
    until(lambda: site.status(rollout_id)["replicas_not_placed"] == {})
