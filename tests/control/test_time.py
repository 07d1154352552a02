"""The logic that reads the clock, with the clock frozen."""

from datetime import UTC, datetime, timedelta

import pytest
from freezegun import freeze_time

from rollout.clock import Clock, utc_now
from rollout.control.execution import decisions, journal
from rollout.control.execution.site_faults import WorkerView
from rollout.control.operations import lifecycle
from rollout.control.plans.plans import find_plan
from rollout.control.state import outbox, workers
from rollout.control.state.claims import claims_to_check
from rollout.control.state.holds import record_holds
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.tables import LoadChangeRow, WebhookRow
from rollout.files.home import Home
from rollout.inventory.firmware import firmware_history, record_observations
from rollout.model.device import Hardware
from rollout.model.jobs import Snapshot
from rollout.model.observations import Observation
from rollout.model.states import HoldPurpose, Phase, PodStep
from rollout.queries.status import rollout_status
from rollout.telemetry.exposure import exposure_between

pytestmark = pytest.mark.usefixtures("each_database")

NOON = datetime(2026, 12, 1, 12, tzinfo=UTC)


def decide(session, rollout_id):
    reading = decisions.Reading(Snapshot.of([]), utc_now(), "none", {})
    return decisions.make_decision(session, rollout_id, reading, WorkerView(None, None, None))


@pytest.fixture
def started(make_site):
    """A rollout at speed 60 whose one pod has just gone out, at a frozen noon."""
    site = make_site(1).load()
    plan_id = site.plan(budget={"p90": "2h"})["id"]
    database = Database.open(Home(site.path).database_url)
    with (
        freeze_time(NOON, real_asyncio=True, ignore=["_pytest"]) as clock,
        database.write() as session,
    ):
        lifecycle.start(session, find_plan(session, plan_id), Clock(60), Operator("ada"))
        run = RolloutRecord(session, plan_id)
        for step in (PodStep.PREPARING, PodStep.READY, PodStep.OUT):
            run.step(run.pod("pod-01"), step)
        run.pod("pod-01").out_at = NOON
        yield session, plan_id, clock


def test_a_pods_clock_runs_in_simulated_time(started):
    session, rollout_id, clock = started
    clock.tick(18)
    status = rollout_status(session, rollout_id)
    assert (status.pods["pod-01"].minutes, status.hours, status.pod_p90_minutes) == (18, 0.3, None)


def test_admission_stops_when_an_unfinished_pod_passes_the_budget(started):
    session, rollout_id, clock = started
    for seconds, state in ((119, "running"), (2, "paused")):
        clock.tick(seconds)
        decide(session, rollout_id)
        assert rollout_status(session, rollout_id).state == state


def test_a_takeover_fences_the_earlier_attempt_and_learns_of_its_lease(started):
    session, rollout_id, clock = started
    first = journal.begin_attempt(session, rollout_id, "pod-01", Phase.FLASH)
    clock.tick(30)
    intent = journal.JournalBatch(intents=[("pod-01-c01", "ForceOff")])
    journal.write_batch(session, first, intent)
    second = journal.begin_attempt(session, rollout_id, "pod-01", Phase.FLASH)
    assert 0 < second.lease_left <= journal.LEASE_SECONDS
    with pytest.raises(journal.SupersededError):
        journal.write_batch(session, first, intent)


def test_a_claimed_pods_workflow_is_checked_again_after_ten_seconds(started):
    session, rollout_id, clock = started
    seen = []
    for seconds in (0, 9, 2):
        clock.tick(seconds)
        seen.append([claim.launched for claim in claims_to_check(session, rollout_id, 10)])
    assert seen == [[False], [], [True]]


def test_history_has_a_row_for_each_change_with_when_it_was_seen(started):
    session, _, clock = started
    for version in ("1", "1", "2"):
        record_observations(session, [Observation("pod-01-c01", Hardware("S1"), {"BMC": version})])
        clock.tick(timedelta(days=1))
    history = firmware_history(session, "pod-01-c01")
    assert [(str(c.seen_at.date()), c.previous, c.version) for c in history] == [
        ("2026-12-01", None, "1"),
        ("2026-12-03", "1", "2"),
    ]


def test_speed_divides_a_deadline_but_never_below_ten_real_seconds():
    with freeze_time(NOON) as frozen:
        began = Clock().now()
        frozen.tick(9)
        assert not Clock(1000).overdue(began, 60)
        frozen.tick(2)
        assert Clock(1000).overdue(began, 60)
        assert not Clock(1).overdue(began, 60)


def test_polls_are_sparse_until_a_step_is_nearly_due():
    with freeze_time(NOON) as frozen:
        clock, polls = Clock(), []
        began = clock.now()
        while clock.since(began) < 660:
            frozen.tick(clock.until_next_poll(began, 600))
            polls.append(round(clock.since(began)))
    assert polls == [240, 600, 654, 713]


def test_a_late_retry_of_the_preparation_does_not_take_a_pod_from_its_upgrade(started):
    session, rollout_id, _ = started
    with pytest.raises(journal.MovedOnError):
        journal.begin_attempt(session, rollout_id, "pod-01", Phase.RELEASE, going_out=False)


def test_resuming_accepts_a_pods_lateness_but_not_what_it_does_next(started):
    session, rollout_id, clock = started
    run = RolloutRecord(session, rollout_id)
    run.pod("pod-01").alarm = "it refused the package"
    clock.tick(121)

    def state_after_a_decision():
        decide(session, rollout_id)
        return run.row.state

    assert state_after_a_decision() == "paused"
    lifecycle.resume(session, rollout_id, Operator("ada"))
    assert state_after_a_decision() == "running"
    run.step(run.pod("pod-01"), PodStep.QUARANTINED)
    assert state_after_a_decision() == "paused"


def test_a_retry_of_reconcile_fences_the_earlier_attempt(started):
    session, rollout_id, _ = started
    first, _ = decisions.begin_reconcile(session, rollout_id, None)
    second, _ = decisions.begin_reconcile(session, rollout_id, None)
    decisions.fence(session, rollout_id, second)
    with pytest.raises(journal.SupersededError):
        decisions.fence(session, rollout_id, first)


def test_a_rollout_whose_decisions_have_stopped_is_stalled_though_its_worker_lives(started):
    session, rollout_id, clock = started
    decisions.begin_reconcile(session, rollout_id, None)
    seen = []
    for seconds in (0, 60):
        clock.tick(seconds)
        workers.report(session, "w", (), None)
        seen.append(rollout_status(session, rollout_id).stalled)
    assert (seen[0], "no decision since 12:00:00" in seen[1]) == (None, True)
    clock.tick(30)
    assert rollout_status(session, rollout_id).stalled == "no worker is running"


def test_one_workers_settings_delete_no_other_workers_webhook(started):
    session, _, _ = started
    outbox.register_webhooks(session, ["old", "new"])
    outbox.register_webhooks(session, ["old"])
    assert session.get(WebhookRow, "new")


def test_a_free_stops_pods_stay_out_of_a_comparison_that_begins_afresh(started):
    session, rollout_id, clock = started
    run = RolloutRecord(session, rollout_id)
    stop = {"job": "j", "replica": "r"}
    run.log("replica_stop", origin=["pod-01"], promised=[], free=True, late_by=5, **stop)
    clock.tick(1)
    run = RolloutRecord(session, rollout_id)
    run.log("pod_back", pod="pod-01")
    run.log("replica_running", **stop)
    session.add(LoadChangeRow(at=utc_now(), pod="pod-01", gpus=32))
    period = NOON + timedelta(hours=1), NOON + timedelta(hours=2), Clock()
    assert sum(exposure_between(session, *period).gpu_seconds.values()) > 0
    assert sum(exposure_between(session, *period, rollout_id).gpu_seconds.values()) == 0


@pytest.mark.parametrize(("phase", "held"), [(Phase.VERIFY, ["pod-01-c01"]), (Phase.RELEASE, [])])
def test_a_decision_holds_an_unhealthy_tray_again_unless_it_is_being_released(started, phase, held):
    session, rollout_id, _ = started
    run = RolloutRecord(session, rollout_id)
    record_holds(run, "pod-01", ["pod-01-c01"], HoldPurpose.UNHEALTHY)
    journal.begin_attempt(session, rollout_id, "pod-01", phase)
    assert decide(session, rollout_id).hold[run.row.holder] == held
