"""Test what a rollout relies on, against each real scheduler and the emulator's."""

import pytest

from rollout.model.terms import Terms
from rollout.schedulers.base import StartRefusedError

from rigs import KEPT, NODES, SLURMS, US, Http, Kubernetes, Slurm
from sites import ONE_TRAY, until

A, B = NODES[:2]


@pytest.fixture(params=["http", "kubernetes", *SLURMS])
def rig(request, make_site, make_slurm, make_kubernetes):
    rigs = {
        "http": lambda: Http(make_site(6, profile=ONE_TRAY)),
        "kubernetes": lambda: Kubernetes(make_kubernetes(NODES)),
    }
    with rigs.get(request.param, lambda: Slurm(make_slurm(NODES, release=request.param)))() as made:
        yield made


def test_a_hold_is_relabelled_in_one_step_and_lifted_only_by_its_own_label(rig):
    for label in (KEPT, US, US, KEPT):
        assert rig.hold([A, B], label) == set()
        assert rig.look().holds == {A: label, B: label}
    rig.hold([A], "rollout:other")
    rig.hold([A], "rollout:other/reserved")
    for label in (US, "rollout:other", "rollout:other/reserved"):
        rig.release([A, B], label)
    rig.release([B], KEPT)
    assert rig.look().holds == {A: KEPT}
    rig.release([A, B], KEPT)
    assert rig.look().holds == {}


def test_someone_elses_hold_is_neither_overwritten_nor_lifted(rig):
    rig.hold_as_another(A)
    theirs = rig.look().holds
    for call, label in ((rig.hold, US), (rig.hold, KEPT), (rig.release, KEPT), (rig.release, US)):
        call([A], label)
        assert rig.look().holds == theirs != {}
    rig.lift_as_another(A)
    assert rig.look().holds == {}


def test_a_hold_that_is_lifted_under_us_no_longer_shows(rig):
    rig.hold([A], US)
    rig.lift_as_another(A)
    assert rig.look().holds == {}


def test_a_job_is_movable_only_by_its_own_word_or_an_operators(rig):
    name = rig.submit(False)
    assert not rig.find(name).movable
    rig.overrides[name] = Terms(signal="none")
    assert rig.find(name).movable


def test_a_replica_leaves_stays_stopped_and_starts_on_the_nodes_that_a_rival_was_kept_from(rig):
    name = rig.submit(True)
    origin = rig.await_replica(name, "running").nodes
    taken, *destination, other = sorted(set(NODES) - set(origin))
    rig.hold(NODES, KEPT)
    rig.compete()
    let_go = rig.linger()
    rig.ask_to_stop(name)
    rig.ask_to_stop(name)
    assert rig.await_replica(name, "stopping").nodes == origin
    let_go()
    assert rig.await_replica(name, "stopped").nodes == []

    rig.hold([taken], US)
    with pytest.raises(StartRefusedError):
        rig.ask_to_start(name, [taken, other], "refused")
    rig.ask_to_start(name, destination)
    rig.ask_to_start(name, destination)
    assert rig.await_replica(name, "running").nodes == destination
    rig.ask_to_stop(name)
    state = rig.look()
    assert [(job.name, job.replicas[0].state) for job in state.jobs] == [(name, "running")]
    assert sorted(state.holds) == sorted(set(NODES) - set(destination))

    rig.release([other], KEPT)
    rival = until(lambda: [job for job in rig.look().jobs if job.name != name])
    assert rival[0].replicas[0].nodes == [other]


def test_a_node_returns_only_once_its_agent_is_back(rig):
    if not rig.scheduler.has_agents:
        rig.cluster.do(rig.cluster.devices[A]._lose_power)
        assert rig.look().down == {A}
        return
    rig.hold([A], US)
    rig.cluster.set_agent(A, False)
    assert rig.hold([A], KEPT) == {A}
    assert rig.look().holds == {A: US}
    rig.cluster.set_agent(A, True)
    until(lambda: not rig.look().down)
    assert rig.hold([A], KEPT) == rig.release([A], KEPT) == set()
    assert (rig.look().holds, rig.look().down) == ({}, set())


def test_a_reading_of_some_nodes_says_of_them_what_the_whole_state_does(rig):
    def about(snapshot, node):
        jobs = [job for job, _, nodes in snapshot.occupants if node in nodes]
        return jobs, snapshot.holds.get(node), node in snapshot.down

    def agree():
        whole = rig.look()
        for node in NODES:
            assert about(rig.state_of([node[:6]], [node, "unknown"]), node) == about(whole, node)

    name = rig.submit(True)
    origin = rig.await_replica(name, "running").nodes
    theirs, ours, *destination = sorted(set(NODES) - set(origin))
    rig.hold_as_another(theirs)
    rig.hold([ours], US)
    rig.hold([*origin, *destination], KEPT)
    agree()
    some = rig.state_of([ours[:6]], [ours])
    assert (some.occupants, some.nodes in (None, {ours})) == ([], True)
    let_go = rig.linger()
    rig.ask_to_stop(name)
    rig.await_replica(name, "stopping")
    agree()
    let_go()
    rig.await_replica(name, "stopped")
    agree()
    rig.ask_to_start(name, destination)
    assert about(rig.state_of([destination[0][:6]], destination[:1]), destination[0])[0] == [name]
