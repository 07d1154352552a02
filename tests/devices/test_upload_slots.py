from rollout.devices.api import SMALL_IMAGE

from driving import drive_each_pod


def test_large_images_take_turns_both_when_staged_and_when_armed(make_site, monkeypatch):
    monkeypatch.setattr("workflows.services._MOST_UPLOADS_AT_ONCE", 2)
    site = make_site(1, image_bytes=2 * SMALL_IMAGE).load()
    assert drive_each_pod(site, stage_while_running=True)["pod-01"]["state"] == "upgraded"
    counts = site.record["counts"]
    assert (counts["uploads"], counts["most_uploads_at_once"] <= 2) == (40, True)
