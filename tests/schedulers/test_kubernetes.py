"""Test what is specific to Kubernetes, on a real cluster and under the role that we ship."""

from datetime import UTC, datetime, timedelta

import pytest

from clusters.kubernetes import workload
from rollout.schedulers.base import SchedulerError

from rigs import KEPT, MOVABLE, NODES, US, Kubernetes
from sites import ONE_TRAY, states, until

A = NODES[0]


@pytest.fixture
def rig(make_kubernetes):
    with Kubernetes(make_kubernetes(NODES)) as made:
        yield made


def budget(cluster, app, least):
    spec = {"minAvailable": least, "selector": {"matchLabels": {"app": app}}}
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    cluster.create(kind | {"metadata": {"name": app}, "spec": spec})
    path = f"/apis/policy/v1/namespaces/default/poddisruptionbudgets/{app}"
    return lambda: cluster.call("DELETE", path)


def test_our_cordon_is_put_back_and_nothing_of_ours_is_left(rig):
    rig.hold([A], US)
    rig.change(A, unschedulable=None)
    assert rig.look().holds == {A: US}
    assert rig.cluster.held_nodes() == {A}
    rig.release([A], US)
    node = rig.cluster.node(A)
    assert (node["spec"], node["metadata"].get("annotations")) == ({}, None)


def test_a_cordon_placed_after_ours_was_lifted_is_theirs(rig):
    rig.hold([A], US)
    rig.lift_as_another(A)
    rig.hold_as_another(A)
    rig.release([A], US)
    assert rig.look().holds == {A: "a cordon"}


def test_a_pod_with_no_gpu_stays_with_the_gpu_pods_of_its_owner(rig):
    owner = rig.cluster.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "ray"}}
    )
    link = {"apiVersion": "v1", "kind": "ConfigMap", "name": "ray", "uid": owner["metadata"]["uid"]}
    for name, limits, notes in (("head", {}, MOVABLE), ("worker", {"nvidia.com/GB200": 1}, {})):
        metadata = {
            "name": name,
            "annotations": notes,
            "ownerReferences": [link | {"controller": True}],
        }
        spec = {
            "nodeName": A,
            "containers": [{"name": "c", "image": "none", "resources": {"limits": limits}}],
        }
        rig.cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    rig.hold([A], US)
    state = rig.look()
    assert (state.leaving, [job.movable for job in state.jobs], len(rig.cluster.pods())) == (
        {},
        [False],
        2,
    )


def test_pods_with_no_gpu_are_evicted_within_their_budget_and_daemons_are_left(rig):
    rig.hold(NODES[1:], KEPT)
    rig.submit(False, "Deployment", "web", 1, 0)
    rig.submit(False, "Job", "fragile", 1, 0)
    rig.cluster.create(workload("DaemonSet", "logs", 0, 0))
    daemons = until(lambda: rig.running("logs"))
    lift_budget = budget(rig.cluster, "web", 1)
    rig.hold([A], US)
    (web,) = rig.running("web")
    assert rig.look().leaving == {A: [f"default/{web}"]}
    assert [(job.name, job.movable) for job in rig.look().jobs] == [("default/Job/fragile", False)]
    assert web in rig.running("web")

    lift_budget()
    until(lambda: not rig.look().leaving)
    assert (rig.running("logs"), len(rig.running("fragile"))) == (daemons, 1)


def test_a_namespace_opts_in_and_a_budget_keeps_even_a_suspension_off(rig):
    name = rig.submit(False)
    rig.cluster.call("PATCH", "/api/v1/namespaces/default", {"metadata": {"annotations": MOVABLE}})
    assert rig.find(name).movable
    budget(rig.cluster, "j", 1)
    assert "disruption budget j" in rig.find(name).fixed_because
    with pytest.raises(SchedulerError, match="disruption budget"):
        rig.ask_to_stop(name)
    assert len(rig.running("j")) == 2


@pytest.mark.parametrize(("kind", "pods"), [("StatefulSet", 2), ("Deployment", 1)])
def test_other_controllers_pods_are_evicted_and_let_onto_their_new_nodes(rig, kind, pods):
    rig.submit(True, kind, pods=pods)
    (name,) = (job.name for job in rig.look().jobs)
    destination = sorted(set(NODES) - set(rig.running("j").values()))[:pods]
    rig.hold(NODES, KEPT)
    rig.compete()
    rig.ask_to_stop(name)
    rig.await_replica(name, "stopped")
    rig.ask_to_start(name, destination)
    until(lambda: rig.look() and sorted(rig.running("j").values()) == destination)
    until(lambda: rig.look() and not rig.cluster.node(destination[0])["spec"])
    assert rig.running("rival") == {}


def test_a_node_that_goes_silent_under_gpu_work_is_an_interruption(rig):
    rig.submit(False, pods=1)
    for node in NODES:
        rig.cluster.set_agent(node, False)
    rig.look()
    found = rig.interruptions(datetime.now(UTC) - timedelta(minutes=1))
    assert [each.node for each in found] == list(rig.running("j").values())


@pytest.mark.slow
def test_a_whole_rollout_moves_a_job_that_an_eviction_would_fail(rig, make_site):
    site = make_site(6, profile=ONE_TRAY, speed=300, has_scheduler=False)
    site.couple(
        rig.cluster, kind="kubernetes", kubeconfig=str(rig.cluster.kubeconfig)
    ).load().serve()
    rig.hold_as_another(NODES[5])
    rig.submit(True)
    rig.submit(False, "Deployment", "web", 3, 0)
    rig.cluster.create(workload("DaemonSet", "logs", 0, 0))

    result = site.roll_out(waves=[1, "100%"], limits={"pods_out": 2})
    assert list(states(result).values()) == ["upgraded"] * 5 + ["blocked"]
    status = rig.cluster.call("GET", "/apis/batch/v1/namespaces/default/jobs/j")["status"]
    assert (status["active"], status.get("failed", 0)) == (2, 0)
    assert len(site.events(result.json["id"], "replica_stop")) == 1
    until(lambda: len(rig.running("web")) == 3)
    assert [rig.cluster.node(node)["spec"] for node in NODES] == [{}] * 5 + [
        {"unschedulable": True}
    ]
    site.assert_clean(NODES[5:], held=[])
