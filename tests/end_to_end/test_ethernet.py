"""Rollouts of Ethernet switches under running jobs: leaves with their pods, and spines by plane."""

import pytest

from fleets import job
from sites import Site, states, until

TWO_TRAYS = "extends: clemente\ncompute_trays: 2\nswitch_trays: 0\ngpus_needed: 8\n"
JOBS = [job("big", "pod-01", "pod-02", min_replicas=1)]
SPINES = ("--select", "plane=*")
CANARY, ITS_TWIN = "hall-1-spine-1-1", "hall-1-spine-1-2"


def switch_states(result):
    return {name: switch["state"] for name, switch in result.json["switches"].items()}


def restarted(site):
    return site.do(lambda: sorted(name for name, s in site.switches.items() if s.restarts))


def drained(site):
    return site.do(lambda: [name for name, s in site.switches.items() if s.drained_at is not None])


def assert_nothing_unsafe(site):
    assert site.record["violations"] == []
    for each in site.ok("list")["rollouts"]:
        assert site("audit", each["id"], "--json").json["violations"] == []


@pytest.fixture
def make_fabric(make_site):
    def make(faults=None, pods=2, jobs=JOBS, planes=2, **options):
        site = make_site(pods, jobs, faults, profile=TWO_TRAYS, planes=planes, **options)
        return site.load_both().serve()

    return make


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """Trays, leaves and three planes from one bundle, with the faults that are no failure."""
    faults = dict.fromkeys(["pod-01-leaf", CANARY, "hall-1-spine-3-2"], "no_reply_to_reload")
    path = tmp_path_factory.mktemp("ethernet")
    with Site(path, 2, JOBS, faults, profile=TWO_TRAYS, planes=3) as site:
        site.planned = site.load_both().serve().plan()
        site.id = site.ok("start", site.planned["id"], "--yes")["id"]
        site.result = site.wait(site.id)
        yield site


def test_every_switch_is_upgraded_with_one_download_and_one_restart(done):
    assert (done.result.code, done.result.json["state"]) == (0, "complete")
    assert switch_states(done.result) == dict.fromkeys(done.switches, "upgraded")
    counts = done.record["counts"]
    assert (counts["switch_downloads"], counts["switch_restarts"]) == (8, 8)
    done.assert_clean()


def test_trays_and_leaves_cost_one_outage_and_spines_none(done):
    assert done.record["counts"]["replica_stops"] == 2
    assert [event["pod"] for event in done.events(done.id, "pod_out")] in (
        ["pod-01", "pod-02"],
        ["pod-02", "pod-01"],
    )


def test_each_system_has_a_canary_and_then_planes_go_one_at_a_time(done):
    planes = [(e["plane"], e["spines"]) for e in done.events(done.id, "plane_out")]
    assert planes == [("1", 1), ("3", 1), ("1", 1), ("2", 2), ("3", 1)]


def test_the_plan_prices_the_lost_bandwidth_and_says_what_it_assumes(done):
    ethernet = done.planned["ethernet"]
    # 16 GPUs, for five times 12 minutes, with steps that are longer by 20% / 2.
    assert ethernet["lost_gpu_hours"] == pytest.approx(16 * 1 * 0.1 / 1.1, abs=0.5)
    assert "20% of each step" in ethernet["assumption"]
    assert done.events(done.id, "training_slowed")[-1]["gpus"] == 0


def test_the_inventory_the_status_and_the_report_have_the_switches(done):
    history = done.ok("inventory", "history", CANARY)["history"]
    assert [(h["version"], h["rollout"]) for h in history] == [
        ("4.34.2F", None),
        ("4.35.1F", done.id),
    ]
    assert done("inventory", "drift").code == 0
    assert "8 upgraded" in done("status", done.id).out
    assert done("report", done.id, "--html", done.path / "report.html").code == 0
    assert "hall-1-spine-2-1" in (done.path / "report.html").read_text()
    assert sorted(done.plan()["ethernet"]["up_to_date"]) == sorted(done.switches)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("falls_back", "it came back on 4.34.2F, and not 4.35.1F"),
        ("never_returns", "it did not come back"),
    ],
)
def test_a_spine_that_fails_stays_drained_and_stops_the_next_plane(make_fabric, fault, reason):
    site = make_fabric({ITS_TWIN: fault})
    result = site.roll_out(*SPINES)
    failed = result.json["switches"][ITS_TWIN]
    assert (result.json["state"], failed["state"]) == ("paused", "quarantined")
    assert reason in failed["reason"]
    assert (drained(site), restarted(site)) == ([ITS_TWIN], [CANARY, ITS_TWIN])
    assert ITS_TWIN in site("status").out
    assert_nothing_unsafe(site)
    if fault == "falls_back":
        site.do(site.switches[ITS_TWIN].faults.clear)
        site.ok("resume", result.json["id"], "--yes", "--reason", "it has been repaired")
        assert site.wait(result.json["id"]).json["state"] == "complete"
        assert drained(site) == []
        assert_nothing_unsafe(site)


@pytest.mark.slow
def test_a_drain_that_never_empties_is_undone_and_reported(make_fabric):
    site = make_fabric({CANARY: "drain_never_empties", "hall-1-spine-2-1": "forgets_drain"})
    result = site.roll_out(*SPINES)
    stuck = result.json["switches"][CANARY]
    assert (result.json["state"], stuck["state"]) == ("partial", "blocked")
    assert "did not empty it in 15m" in stuck["reason"]
    assert "The drain was lifted" in stuck["reason"]
    assert (drained(site), len(restarted(site))) == ([], 3)
    # Another spine has taken its place as the canary.
    assert site.events(result.json["id"], "plane_out")[1]["wave"] == 1
    assert_nothing_unsafe(site)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["drained_already", "unreachable"])
def test_while_one_plane_is_impaired_no_other_is_taken(make_site, fault):
    broken = "hall-1-spine-2-2"
    site = make_site(2, JOBS, {broken: fault}, profile=TWO_TRAYS, planes=2).load().serve()
    site("inventory", "scan")
    result = site.roll_out("--select", "plane=1")
    assert result.json["state"] == "paused"
    assert "plane 2 is impaired" in result.json["reason"]
    assert restarted(site) == []
    assert drained(site) == [broken] * (fault == "drained_already")
    assert_nothing_unsafe(site)


@pytest.mark.slow
def test_unsaved_changes_are_neither_saved_nor_lost(make_fabric):
    site = make_fabric({CANARY: "unsaved_changes"})
    result = site.roll_out("--select", f"device={CANARY}")
    assert "nobody has saved" in result.json["switches"][CANARY]["reason"]
    assert (site.switches[CANARY].has_unsaved_changes, restarted(site)) == (True, [])


@pytest.mark.slow
def test_a_pod_is_not_released_while_a_link_of_its_leaf_is_down(make_fabric):
    site = make_fabric({"pod-01-leaf": "link_stays_down"}, pods=1, jobs=[])
    result = site.roll_out("--select", "pod=pod-01")
    assert states(result) == {"pod-01": "quarantined"}
    assert "swp1 did not" in result.json["pods"]["pod-01"]["reason"]
    assert sorted(site.record["holds"]) == ["pod-01-c01", "pod-01-c02"]
    assert_nothing_unsafe(site)


@pytest.mark.slow
def test_a_leaf_does_not_wait_for_the_trays_of_a_pod_that_has_failed(make_fabric):
    site = make_fabric({"pod-01-c01": "too_large"}, pods=1, jobs=[])
    result = site.roll_out("--select", "pod=pod-01", stage_while_running=False)
    assert states(result) == {"pod-01": "quarantined"}
    until(lambda: site.status(result.json["id"])["switches"]["pod-01-leaf"]["state"] == "upgraded")
    assert_nothing_unsafe(site)


@pytest.mark.slow
def test_a_failed_leaf_is_tried_again_with_its_pods(make_fabric):
    site = make_fabric({"pod-01-leaf": "falls_back"}, jobs=[], pods_per_leaf=2)
    result = site.roll_out("--select", "pod=*")
    assert set(states(result).values()) == {"quarantined"}
    site.do(site.switches["pod-01-leaf"].faults.clear)
    site.ok("pod", "retry", "pod-01")
    site.ok("resume", result.json["id"], "--yes", "--reason", "it has been repaired")
    assert site.wait(result.json["id"]).json["state"] == "complete"
    assert (site.record["holds"], site.switches["pod-01-leaf"].version) == ({}, "5.15.1")
    assert_nothing_unsafe(site)


@pytest.mark.usefixtures("on_postgres")
def test_pods_that_share_a_leaf_go_out_together_for_the_leaf_alone(make_fabric):
    jobs = [job("big", "pod-01 pod-02", "pod-03 pod-04", min_replicas=1)]
    site = make_fabric(pods=4, jobs=jobs, pods_per_leaf=2)
    result = site.roll_out("--select", "device=*-leaf")
    assert switch_states(result) == {"pod-01-leaf": "upgraded", "pod-03-leaf": "upgraded"}
    counts = site.record["counts"]
    assert (counts["replica_stops"], counts.get("power_cycles", 0)) == (2, 0)
    assert (result.code, site.record["holds"], site.record["replicas_down"]) == (0, {}, [])
    assert_nothing_unsafe(site)


@pytest.mark.slow
def test_a_leaf_whose_pods_cant_be_out_together_is_named_and_their_trays_go_on(make_fabric):
    site = make_fabric(pods_per_leaf=2)
    result = site.roll_out("--select", "pod=*")
    leaf = result.json["switches"]["pod-01-leaf"]
    assert (result.json["state"], leaf["state"]) == ("partial", "blocked")
    assert "more replicas of big than it can spare" in leaf["reason"]
    assert (set(states(result).values()), restarted(site)) == ({"upgraded"}, [])
    assert_nothing_unsafe(site)


@pytest.mark.slow
def test_a_rollback_undoes_the_switches_and_returns_the_failed_one_to_service(make_fabric):
    site = make_fabric({ITS_TWIN: "link_stays_down"})
    rollout = site.roll_out().json["id"]
    assert drained(site) == [ITS_TWIN]
    assert "1 of its 2 links came back" in site.status(rollout)["switches"][ITS_TWIN]["reason"]
    site.ok("rollback", rollout, "--yes", "--reason", "a link stays down")
    assert site.wait(rollout).json["state"] == "rolled_back"
    site.emulated.target = 0
    site.assert_clean()


@pytest.mark.slow
def test_a_halt_sends_nothing_to_a_drained_spine_until_it_is_lifted(make_fabric):
    site = make_fabric({CANARY: "drain_never_empties"})
    spine = site.switches[CANARY]
    site.edit(site.path / "site.yaml", lambda s: s["ethernet"].update(deadlines={"drain": "9d"}))
    rollout = site.start("--select", f"device={CANARY}")
    until(lambda: drained(site))
    site.ok("halt", "--reason", "a test")
    site.do(spine.faults.clear)
    until(lambda: site.status(rollout)["switches"][CANARY]["phase"] == "undrain")
    assert (restarted(site), drained(site)) == ([], [CANARY])
    site.ok("halt", "--lift")
    site.ok("resume", rollout)
    assert site.wait(rollout).json["state"] == "complete"
    assert (restarted(site), drained(site)) == ([CANARY], [])
    assert_nothing_unsafe(site)


@pytest.mark.slow
def test_converge_brings_switches_to_their_target_and_leaves_pinned_ones(make_fabric):
    site = make_fabric(pods=1, jobs=[])
    site.policy()
    site.ok("target", "set", site.files.bundle_name, "--select", "plane=*")
    site.ok("pin", "add", "--select", f"device={ITS_TWIN}", "--reason", "a test")
    assert len(site("inventory", "drift", "--json").json["off_target"]) == 3
    (started,) = site.ok("converge", "--yes")["rollouts"]
    assert site.wait(started["id"]).json["state"] == "complete"
    assert restarted(site) == [CANARY, "hall-1-spine-2-1", "hall-1-spine-2-2"]
    assert site.ok("converge", "--yes")["rollouts"] == []
