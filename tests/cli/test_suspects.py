"""`reliability --suspects`, and the emulator's interruptions."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from rollout.emulator.layout import lay_out
from rollout.emulator.site import EmulatedSite
from rollout.files.fault_trace import DAY, FaultTrace, Outage
from rollout.model.jobs import CHECKPOINT_SECONDS

from fleets import PLATFORMS, job
from sites import rollout

NOW = datetime.now(UTC)


def report(site, *rows, header="time,device,id"):
    lines = [f"{(NOW - timedelta(days=age)).isoformat()},{rest}" for age, rest in rows]
    (site.path / "faults.csv").write_text("\n".join([header, *lines]))
    site.ok("interruptions", "import", site.path / "faults.csv")


def scores(site, *options):
    found = site.ok("reliability", "--suspects=9", *options)["suspects"]
    return [(each["device"], round(each["score"], 2)) for each in found]


def test_a_fault_fades_and_is_shared_by_the_trays_of_its_incident(make_site):
    site = make_site(2).load()
    assert "No tray is suspect" in site("reliability", "--suspects=3").out
    rows = [(21, "pod-01-c01,a"), (42, "pod-01-c01,b"), (0, "pod-01-c02,c"), (0, "pod-02-c02,c")]
    for _ in range(2):
        report(site, *rows, (0, "pod-02-s01,a switch"), (300, "pod-02-c09,long ago"))
    assert scores(site) == [("pod-01-c01", 0.75), ("pod-01-c02", 0.5), ("pod-02-c02", 0.5)]
    assert scores(site, "--until=30d") == [("pod-01-c01", 0.67)]
    assert "2 interruptions in 180 days" in site("reliability", "--suspects=1").out
    assert "such as 20" in site("reliability", "--suspects=-1").err


def test_a_row_with_a_pod_and_a_node_blames_the_node_until_it_is_replaced(make_site):
    site = make_site(1).load()
    report(site, (1, "pod-01,pod-01-c03"), (2, "pod-01,"), header="time,pod,node")
    assert scores(site) == [("pod-01-c03", 0.97)]
    site.ok("inventory", "replace", "pod-01-c03", "--serial=NEW")
    assert scores(site) == []


def test_a_replayed_fault_restarts_its_replica_on_a_spare_tray_until_the_repair():
    outages = {f"s{n}": [Outage(day * DAY, 20 * 3600) for day in range(10)] for n in range(400)}
    specs = lay_out(1, [PLATFORMS["clemente"]], 1)
    site = EmulatedSite(specs, random_faults=False, trace=FaultTrace(10 * DAY, outages))
    site.scheduler.submit(job("gang", "pod-01"))
    timeline, replica = site.world.timeline, site.scheduler.replicas["gang"][0]

    def pass_time(seconds):
        timeline._began -= seconds
        timeline.catch_up()

    while not site.interruptions.reported:
        pass_time(CHECKPOINT_SECONDS)
    node = site.interruptions.reported[0][2]
    assert (replica.state, len(replica.nodes), node in replica.nodes) == ("starting", 16, False)
    pass_time(19 * 3600)
    assert node in site.scheduler.holds
    pass_time(3600)
    assert node not in site.scheduler.holds


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "Invalid JSON"),
        ("[]", "needs a fault_start"),
        (json.dumps([{"node_id": "a", "event_time": "soon"}]), "entry 1, event_time"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, content, complaint):
    (tmp_path / "trace.json").write_text(content)
    result = rollout(tmp_path / "home", "emulate", "--trace", tmp_path / "trace.json")
    assert (result.code, complaint in result.err) == (2, True), result


def test_a_node_that_is_not_in_its_lines_pod_gets_a_warning(make_site):
    site = make_site(2).load()
    (site.path / "log.csv").write_text("time,pod,node\n2020-01-01T10:00Z,pod-01,pod-02-c01\n")
    result = site("interruptions", "import", site.path / "log.csv")
    assert (result.code, "pod-02-c01: not a compute tray of the pod" in result.err) == (0, True)
