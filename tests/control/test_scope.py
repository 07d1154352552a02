"""What one decision loads, and when the layout is loaded again."""

import pytest
from sqlalchemy import update

from rollout.clock import Clock
from rollout.control.execution.planner_state import planner_state
from rollout.control.operations import lifecycle
from rollout.control.plans.fleet import Fleet
from rollout.control.plans.plans import find_plan
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.tables import DeviceRow, MoveRow, NoticeRow, PodRow
from rollout.files.home import Home
from rollout.inventory.layout import layout_of
from rollout.inventory.platforms import stored_platforms
from rollout.model.jobs import Snapshot
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.index import FleetIndex

from fleets import job

pytestmark = pytest.mark.usefixtures("each_database")

HALL = ["pod-01", "pod-02", "pod-03"]


@pytest.fixture
def site(make_site):
    return make_site(9, fabrics=3).load()


@pytest.fixture
def rollouts(site):
    """Two rollouts of one pod each, in different fabrics."""
    plans = [
        site.plan(f"--select=pod={p}", limits={"pods_out": "20%"}) for p in ("pod-01", "pod-07")
    ]
    with Database.open(Home(site.path).database_url).write() as session:
        for plan in plans:
            lifecycle.start(session, find_plan(session, plan["id"]), Clock(), Operator("ada"))
        yield [RolloutRecord(session, plan["id"]) for plan in plans]


def state_of(rollout, *jobs):
    platforms = stored_platforms(rollout.session)
    fleet = Fleet(rollout.session, Snapshot.of(list(jobs)), platforms, rollout.row)
    return planner_state(rollout, fleet, rollout.pods())


def test_a_decision_has_its_own_pool_and_the_jobs_on_it_and_knows_the_fleets_size(rollouts):
    state = state_of(rollouts[0], job("wide", "pod-02", "pod-05"), job("far", "pod-08"))
    assert (sorted(state.pods), state.fleet_size) == (HALL, 9)
    assert [(each.name, len(each.replicas)) for each in state.jobs] == [("wide", 2)]


def test_a_replica_that_reaches_into_another_fabric_is_seen_whole(rollouts):
    assert sorted(state_of(rollouts[0], job("j", "pod-03 pod-04")).pods) == [*HALL, "pod-04"]


def test_a_pod_that_is_out_in_another_fabric_still_counts(rollouts):
    ours, other = rollouts
    ours.session.get_one(PodRow, "pod-05").quarantined_by = other.id
    other.pod("pod-07").step = "out"
    pods = state_of(ours).pods
    assert (pods["pod-05"].quarantined, pods["pod-07"].out_elsewhere, len(pods)) == (True, True, 5)


def test_a_job_for_which_another_rollout_has_raised_the_limit_is_seen(rollouts):
    ours, other = rollouts
    move = {"job": "big", "replica": "r0", "kind": "rotate", "promised": [], "stop_op": "1"}
    origin = ["pod-07", "pod-08"]
    ours.session.add(MoveRow(**move, rollout=other.id, origin=origin, stopped_at=other.now))
    state = state_of(ours, job("big", "pod-07 pod-08", "pod-04 pod-05", min_replicas=1))
    assert {"pod-04", "pod-05"} < state.pods.keys()


@pytest.mark.parametrize("by_node", [False, True])
def test_a_large_replica_in_another_fabric_raises_the_limit_as_it_did_in_the_plan(
    rollouts, by_node
):
    ours, big = rollouts[0], job("big", "pod-07 pod-08", "pod-04 pod-05", min_replicas=1)
    trays = layout_of(ours.session).trays
    for replica in big.replicas if by_node else ():
        replica.pods, replica.nodes = [], [node for pod in replica.pods for node in trays[pod]]
    state = state_of(ours, big)
    assert DecisionContext(state, FleetIndex(state, 7200), ours.policy, 0).out_limit == 3


def test_a_job_that_may_be_ended_is_seen_in_every_fabric_whose_power_it_draws(rollouts):
    ours = rollouts[0]
    ours.session.add(NoticeRow(rollout=ours.id, job="wide", line="", wanted_at=ours.now))
    state = state_of(ours, job("wide", "pod-01", "pod-05", movable=False))
    assert FleetIndex(state, 7200).placed.keys() == {("wide", "r0"), ("wide", "r1")}


def test_the_layout_is_loaded_again_only_when_the_inventory_changes(site):
    database = Database.open(Home(site.path).database_url)

    def layout():
        with database.read() as session:
            return layout_of(session)

    first = layout()
    site.ok("inventory", "scan")
    assert layout() is first
    site.ok("inventory", "exclude", "pod-01-c01", "--reason=bent")
    assert layout().excluded == {"pod-01-c01"}
    site.ok("inventory", "retire", "--select=pod=pod-09", "--yes")
    assert "pod-09" not in layout().pools
    with database.write() as session:
        session.execute(update(DeviceRow).filter_by(name="pod-02-c01").values(node="renamed"))
        assert layout_of(session).pod_of["renamed"] == "pod-02"
        session.rollback()
    assert "renamed" not in layout().pod_of


def test_a_reservation_that_has_no_record_is_seen_in_any_fabric(rollouts):
    ours = rollouts[0]
    snapshot = Snapshot(jobs=[], holds={"pod-05-c01": f"{ours.row.holder}/reserved"}, down=set())
    fleet = Fleet(ours.session, snapshot, stored_platforms(ours.session), ours.row)
    assert fleet.nodes["pod-05"].reserved == ["pod-05-c01"]
