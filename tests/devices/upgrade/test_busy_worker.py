from collections import Counter

from rollout.devices.transport import http

from driving import drive_each_pod


def test_uploads_take_turns_both_when_staged_and_when_armed(make_site, monkeypatch):
    monkeypatch.setattr("rollout.runtime.connections._MOST_UPLOADS_AT_ONCE", 2)
    site = make_site(1, image_bytes=2**21).load()
    assert drive_each_pod(site, stage_while_running=True)["pod-01"]["state"] == "upgraded"
    counts = site.record["counts"]
    assert (counts["uploads"], counts["most_uploads_at_once"] <= 2) == (40, True)


def test_a_lease_that_lapses_is_not_held_against_the_device(make_site, monkeypatch):
    tries, request = Counter(), http.JsonApi._request

    async def too_late_at_first(self, method, uri, data, *rest):
        """Expire the lease more often than a device's own failures would be retried."""
        if method == "POST":
            tries[self, uri] += 1
            is_wanted = "pod-01-c01" in self._base and "multipart" in uri
            is_wanted |= "pod-01-s01" in self._base and "Reset" in uri
            if is_wanted and tries[self, uri] <= 4:
                leased = data._parts[0][0] if "multipart" in uri else data
                leased.lease_until = 0
                tries["lapsed"] += 1
        return await request(self, method, uri, data, *rest)

    monkeypatch.setattr(http.JsonApi, "_request", too_late_at_first)
    site = make_site(1).load()
    assert drive_each_pod(site)["pod-01"]["state"] == "upgraded"
    record = site.record
    assert tries["lapsed"] >= 8
    assert (record["counts"]["writes"], record["counts"]["power_cycles"]) == (20, 11)
    assert record["violations"] == []
