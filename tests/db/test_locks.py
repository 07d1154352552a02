"""Writers that contend on PostgreSQL, each from a process of its own as far as it can tell."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import pytest
from sqlalchemy import func, select, text

from rollout.clock import Clock
from rollout.control.execution import journal
from rollout.control.execution.journal import JournalBatch, SupersededError
from rollout.control.operations import lifecycle
from rollout.control.operations.urgent import apply_requests
from rollout.control.plans.plans import find_plan
from rollout.control.state import halts, outbox
from rollout.control.state.rollout import RolloutRecord
from rollout.db import inbox
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.locks import EVERYTHING, SITE, pod_locks
from rollout.db.tables import DiscoveryRow, IntentRow
from rollout.files.home import Home
from rollout.inventory.discoveries import store_discoveries
from rollout.model.discovery import Discovery
from rollout.model.states import Phase, PodStep
from rollout.queries.audit_input import every_event

from sites import ONE_TRAY, until

PODS = ["pod-01", "pod-02", "pod-03", "pod-04"]


class Writers(ExitStack):
    def __init__(self, site):
        super().__init__()
        self.url, self.id = Home(site.path).database_url, site.plan()["id"]
        self.pool = self.enter_context(ThreadPoolExecutor(8))
        self.reader = self.database()
        with self.reader.write() as session:
            lifecycle.start(session, find_plan(session, self.id), Clock(), Operator("ada"))
            run = RolloutRecord(session, self.id)
            for pod in PODS:
                for step in (PodStep.PREPARING, PodStep.READY, PodStep.OUT):
                    run.step(run.pod(pod), step)
        self.attempts = {pod: self.take_over(pod).result(30) for pod in PODS}

    def database(self):
        self.callback((database := Database(self.url)).engine.dispose)
        return database

    def open(self, locks):
        return self.database().write(locks=locks)

    def submit(self, locks, work, *arguments):
        def run(database):
            with database.write(locks=locks) as session:
                return work(session, *arguments)

        return self.pool.submit(run, self.database())

    def take_over(self, pod):
        return self.submit(pod_locks(pod), journal.begin_attempt, self.id, pod, Phase.FLASH)

    def send(self, pod):
        return self.submit(pod_locks(pod), journal.write_intents, self.attempts[pod], cycle(pod))

    def await_waiting(self, writers=1):
        def waiting():
            with self.reader.read() as session:
                return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

        until(lambda: waiting() == writers)


def cycle(pod):
    return JournalBatch(intents=[(f"{pod}-c01", "cycle: AuxPowerCycle")])


@pytest.fixture
def writers(on_postgres, make_site):
    with Writers(make_site(len(PODS), profile=ONE_TRAY).load()) as made:
        yield made


def test_a_journal_waits_neither_for_a_decision_nor_for_another_pod(writers):
    with writers.open(SITE) as deciding, writers.open(pod_locks("pod-02")) as other:
        RolloutRecord(deciding, writers.id).log("soak")
        deciding.flush()
        journal.write_intents(other, writers.attempts["pod-02"], cycle("pod-02"))
        assert writers.send("pod-01").result(30).may_send
        assert writers.take_over("pod-03").result(30).epoch == 2


def test_a_takeover_waits_for_a_write_under_way_and_learns_of_its_lease(writers):
    with writers.open(pod_locks("pod-01")) as session:
        journal.write_intents(session, writers.attempts["pod-01"], cycle("pod-01"))
        successor = writers.take_over("pod-01")
        writers.await_waiting()
    assert successor.result(30).lease_left != 0


def test_a_write_that_waited_for_a_takeover_is_fenced_off(writers):
    with writers.open(pod_locks("pod-01")) as session:
        journal.begin_attempt(session, writers.id, "pod-01", Phase.FLASH)
        late = writers.send("pod-01")
        writers.await_waiting()
    with pytest.raises(SupersededError):
        late.result(30)
    with writers.reader.read() as session:
        assert session.scalar(select(func.count(IntentRow.id))) == 0


def test_takeovers_at_once_get_different_epochs(writers):
    attempts = [writers.take_over("pod-01") for _ in range(8)]
    assert sorted(each.result(30).epoch for each in attempts) == list(range(2, 10))


@pytest.mark.parametrize("by_a_decision", [False, True])
def test_a_halt_comes_after_the_intents_under_way_and_refuses_later_ones(writers, by_a_decision):
    with writers.open(pod_locks("pod-01")) as session:
        journal.write_intents(session, writers.attempts["pod-01"], cycle("pod-01"))
        if by_a_decision:
            inbox.post(writers.reader.engine, inbox.Request("halt", "everything", "ada", None))
            halting = writers.submit(SITE, apply_requests)
        else:
            halting = writers.submit(EVERYTHING, halts.halt, Operator("ada"))
        writers.await_waiting()
        later = writers.send("pod-02")
        writers.await_waiting(2)
    halting.result(30)
    assert not later.result(30).may_send
    with writers.reader.read() as session:
        names = [event["event"] for event in every_event(session, writers.id)]
    assert [n for n in names if n in ("device_action", "halted")] == ["device_action", "halted"]


def test_a_webhook_misses_no_event_of_pods_that_write_at_once(writers):
    writers.submit(SITE, outbox.register_webhooks, ["hook"]).result(30)
    first, second = (JournalBatch(events=[("device_failed", {})]) for _ in range(2))
    with writers.open(first.locks("pod-01")) as session:
        journal.write_batch(session, writers.attempts["pod-01"], first)
        session.flush()  # so it has the lower id, and commits last if nothing stops the other
        attempt = writers.attempts["pod-02"]
        other = writers.submit(second.locks("pod-02"), journal.write_batch, attempt, second)
        writers.await_waiting()
    other.result(30)
    received = []
    with writers.open(SITE) as session:
        while notice := outbox.next_notice(session, "hook", ["device_failed"]):
            received.append(notice.details["pod"])
            outbox.record_delivery(session, "hook", notice, is_done=True)
    assert received == ["pod-01", "pod-02"]


def test_an_event_cannot_be_logged_under_a_pods_lock_alone(writers):
    with pytest.raises(RuntimeError, match="only a pod"), writers.open(pod_locks("pod-01")) as s:
        RolloutRecord(s, writers.id).log("device_failed")


def test_the_audit_gets_intents_in_order_of_time_whatever_their_ids(writers):
    for each in [writers.send(pod) for pod in PODS * 2]:
        each.result(30)
    with writers.open(SITE) as session:
        first, *_, last = session.scalars(select(IntentRow).order_by(IntentRow.id))
        first.at, last.at = last.at, first.at
        times = [event["at"] for event in every_event(session, writers.id)]
    assert times == sorted(times)


def test_pods_that_book_uploads_at_once_get_separate_turns(writers):
    with writers.open(pod_locks("pod-01")) as session:
        turns = [journal.book_link(session, writers.attempts["pod-01"], 600)]
        others = [
            writers.submit(pod_locks(pod), journal.book_link, writers.attempts[pod], 600)
            for pod in PODS[1:]
        ]
        writers.await_waiting(3)
    turns += [each.result(30) for each in others]
    assert [(b - a).total_seconds() for a, b in pairwise(sorted(turns))] == [600] * 3


def test_two_pods_may_store_the_same_new_discovery_at_once(writers):
    found = [Discovery(said={})]
    with writers.open(pod_locks("pod-01")) as session:
        store_discoveries(session, found)
        other = writers.submit(pod_locks("pod-02"), store_discoveries, found)
        writers.await_waiting()
    other.result(30)
    with writers.reader.read() as session:
        assert session.scalar(select(func.count(DiscoveryRow.digest))) == 1
