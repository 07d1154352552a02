"""`status`, `status --pod` and `report`, on real rollouts."""

import json
from urllib.request import urlopen

import pytest

from rollout.emulator import updates
from rollout.emulator.faults import BadBundle
from rollout.emulator.refusal import RefusalError

from fleets import job
from sites import REPAIR_SPEED

pytestmark = pytest.mark.slow

NASTY = "</svg></title><img src=x onerror=alert(1)>\"'[red]{{7*7}}\x1b[2J\u202e"
AS_TEXT = "</svg></title><img src=x onerror=alert(1)>\"'[red]{{7*7}}\\x1b[2J\\u202e"


@pytest.mark.usefixtures("each_database")
def test_a_devices_own_words_reach_the_operator_as_text(make_site, browse, monkeypatch):
    def refuse_one(tray, *arguments):
        if tray.name == "pod-02-c03":
            raise RefusalError(400, "Vendor.1.0.Odd", NASTY + "\0")
        return accept(tray, *arguments)

    accept = updates.begin
    monkeypatch.setattr(updates, "begin", refuse_one)
    site = make_site(4, [job(NASTY, "pod-01", "pod-02", min_replicas=1)]).load().serve()
    plan = site.plan(waves=[1, "100%"], approve_after=[1], limits={"failed_devices": "50%"})
    rollout_id, path = plan["id"], site.path / "report.html"

    site.ok("report", rollout_id, "--html", path)
    with browse(path) as page:
        assert page.locator("h1 .badge").inner_text() == "planned"
        assert page.locator(".pods i").all_inner_texts().count("2") == 3
        assert page.locator("figure").count() == 4

    paused = site("start", rollout_id, "--yes", "--wait")
    assert f"rollout approve {rollout_id}" in paused.out
    assert "left once it goes on" in paused.out
    site.ok("approve", rollout_id, "--reason", NASTY)
    watched = site("status", rollout_id, "--watch")
    changes = [line[10:] for line in watched.out.splitlines() if line[2:3] == ":"]
    assert watched.code == 4
    assert "Pods: 3 upgraded, 1 degraded" in changes
    assert changes.count(f"Rollout: {rollout_id} of emulated-2026.12") == 1

    story = site("status", rollout_id, "--pod", "pod-02").out
    assert AS_TEXT in story
    assert "rollout repair pod-02-c03" in story
    assert "\x1b" not in story + watched.out
    link = site.ok("status", rollout_id, "--pod", "pod-02")["temporal_ui"]
    assert link in story
    with urlopen(link.replace("/namespaces/", "/api/v1/namespaces/")) as reply:
        assert json.load(reply)["workflowExecutionInfo"]["type"]["name"] == "Pod"
    assert "Did you mean 'pod-0" in site("status", rollout_id, "--pod", "pod-2").err

    site.ok("report", rollout_id, "--html", path)
    status = site.ok("status", rollout_id)
    with browse(path) as page:
        assert page.locator("img, script").count() == 0
        assert [page.locator(f".pods .{state}").count() for state in ("upgraded", "degraded")] == [
            3,
            1,
        ]
        assert AS_TEXT in page.locator("#repairs tbody tr").inner_text()
        assert AS_TEXT in page.locator("#gates").inner_text()
        assert f"{AS_TEXT}/r0" in page.locator("#timeline").text_content()
        assert page.locator("#timeline rect.pause").count() == 1
        assert page.locator("#gates .pass").count() == 2
        assert f"{status['lost_gpu_hours']:,.0f}" in page.locator("#forecast").inner_text()
        assert f"{status['pod_p90_minutes']:g} min" in page.locator("#headlines").inner_text()
        assert {"flash", "activate"} <= set(page.locator("#phases td").all_inner_texts())
    assert "Check the path" in site("report", rollout_id, "--html", site.path / "no" / "r").err


def test_a_rollback_is_part_of_the_story(make_site, browse):
    site = make_site(2, bad_bundle=BadBundle.KILLS_SWITCHES).load_both().serve()
    rollout_id = site.roll_out(waves=[1, "100%"], on_failure="rollback").json["id"]
    story = site.ok("status", rollout_id, "--pod", "pod-01")
    assert story["status"]["state"] == "quarantined"
    assert [each["status"]["state"] for each in story["rollbacks"]] == ["rolled_back"]

    site.ok("report", rollout_id, "--html", site.path / "report.html")
    with browse(site.path / "report.html") as page:
        assert page.locator("h1 .badge").inner_text() == "rolled back"
        failed, undone = (
            page.locator(f"#timeline rect.{look}").first for look in ("lost", "undone")
        )
        assert float(failed.get_attribute("x")) < float(undone.get_attribute("x"))
        assert page.locator("#gates .fail").count() == 1


def test_a_replaced_tray_is_not_blamed_for_the_one_before(make_site, browse):
    site = make_site(1, faults={"pod-01-c03": "never_returns"}, speed=REPAIR_SPEED).load().serve()
    rollout_id = site.roll_out(limits={"failed_devices": "50%"}).json["id"]
    broken = site.devices["pod-01-c03"].serial
    site.do(lambda: site.emulated.replace("pod-01-c03", 1))
    repair = site.ok("repair", "pod-01-c03", "--yes", "--wait")["id"]

    story = site("status", rollout_id, "--pod", "pod-01").out
    site.ok("report", rollout_id, "--html", site.path / "report.html")
    with browse(site.path / "report.html") as page:
        for text in (story, page.locator("#repairs").inner_text()):
            assert f"serial {broken}" in text
            assert f"verified by {repair}" in text
            assert "rollout repair" not in text
