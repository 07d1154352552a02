"""Test what is specific to Kubernetes, on a real cluster and under the role that we ship."""

from datetime import UTC, datetime, timedelta

import pytest

from clusters.kubernetes import workload
from rollout.clock import Clock
from rollout.model.terms import Terms
from rollout.schedulers.base import SchedulerError, StartRefusedError
from rollout.schedulers.kubernetes.api import Api
from rollout.schedulers.kubernetes.batch import ignores_disruption, survives_eviction
from rollout.schedulers.kubernetes.pods import uses_gpus
from rollout.schedulers.kubernetes.scheduler import KubernetesScheduler

from rigs import KEPT, MOVABLE, NODES, US, Kubernetes
from sites import ONE_TRAY, states, until

A, B, C = NODES[:3]
IGNORE_DISRUPTION = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}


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


def on_exit(action, operator, *values):
    return {"action": action, "onExitCodes": {"operator": operator, "values": values}}


def set_allocatable(rig, node, gpus):
    status = {"allocatable": {"nvidia.com/gpu": str(gpus)}}
    rig.cluster.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": status})


def with_hold_labels(rig, labels):
    api = Api(rig.cluster.kubeconfig, None)
    rig.scheduler = KubernetesScheduler(api, [], Clock(), rig.read_context, hold_labels=labels)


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


def test_gpu_work_that_breaks_off_as_a_health_check_marks_its_node_is_an_interruption(rig):
    names = ("cordoned", "tainted", "finished", "moved", "unmarked", "running", "rebooted")
    rig.cluster.add_node("seventh", 4)
    for name in names:
        rig.cluster.create(workload("Job", name, 1, 4, MOVABLE))
    until(lambda: len(rig.cluster.busy_nodes()) == 7 and all(map(rig.running, names)))
    pods, nodes = ({n: next(iter(rig.running(n).items()))[at] for n in names} for at in (0, 1))
    rig.look()
    rig.change(nodes["tainted"], taints=[{"key": "example.org/xid", "effect": "NoSchedule"}])
    rig.ask_to_stop("default/Job/moved")
    for name, code in {
        "cordoned": 1,
        "tainted": 1,
        "finished": 0,
        "unmarked": 1,
        "rebooted": 1,
    }.items():
        rig.cluster.end_pod(pods[name], code)
    rig.await_replica("default/Job/moved", "stopped")
    rig.cluster.set_agent(nodes["rebooted"], True)
    for name in ("cordoned", "finished", "moved", "running", "rebooted"):
        rig.hold_as_another(nodes[name])
    rig.look()
    found = rig.interruptions(datetime.now(UTC) - timedelta(minutes=5))
    assert sorted((each.id, each.node) for each in found) == [
        (f"kubernetes:default/Job/{name}", nodes[name]) for name in names[:2]
    ]


@pytest.mark.parametrize(
    ("notes", "container", "expected"),
    [
        ({"gpu-fraction": "0.5"}, {}, True),
        ({"gpu-memory": "2000"}, {}, True),
        ({}, {"resources": {"limits": {"volcano.sh/vgpu-number": "1"}}}, True),
        ({}, {"resources": {"limits": {"aliyun.com/gpu-mem": "8"}}}, True),
        ({}, {"resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}}, True),
        ({}, {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}, True),
        ({}, {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]}, False),
        ({}, {"resources": {"limits": {"nvidia.com/gpu": "0", "cpu": "4"}}}, False),
    ],
)
def test_every_way_of_getting_a_gpu_counts(notes, container, expected):
    pod = {"metadata": {"annotations": notes}, "spec": {"containers": [container]}}
    assert uses_gpus(pod) == expected


def test_a_share_of_a_gpu_or_a_refusal_is_waited_for_and_not_evicted(rig):
    kept = {
        "share": {"gpu-fraction": "0.5"},
        "autoscaler": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
        "karpenter": {"karpenter.sh/do-not-disrupt": "true"},
    }
    for name, notes in (kept | {"web": {}}).items():
        rig.cluster.create(workload("StatefulSet", name, 1, 0, notes))
    until(lambda: all(map(rig.running, [*kept, "web"])))
    rig.hold(NODES, US)
    until(lambda: not rig.look().leaving)
    jobs = {job.name: job.movable for job in rig.look().jobs}
    assert jobs == {f"default/StatefulSet/{name}": False for name in kept}
    assert (all(map(rig.running, kept)), rig.running("web")) == (True, {})
    rig.overrides["default/StatefulSet/karpenter"] = Terms()
    until(lambda: rig.look() and not rig.running("karpenter"))


@pytest.mark.parametrize(
    ("rules", "retries", "survives", "consents"),
    [
        ([on_exit("FailJob", "In", 42), IGNORE_DISRUPTION], 0, True, True),
        ([on_exit("FailJob", "NotIn", 137, 143), IGNORE_DISRUPTION], 0, True, True),
        ([on_exit("FailJob", "NotIn", 0), IGNORE_DISRUPTION], 6, False, False),
        ([on_exit("FailJob", "In", 137), IGNORE_DISRUPTION], 6, False, False),
        ([on_exit("Count", "In", 143), IGNORE_DISRUPTION], 0, False, False),
        ([on_exit("FailJob", "In", 42)], 6, True, False),
        ([on_exit("FailJob", "In", 42)], 0, False, False),
        ([on_exit("Ignore", "NotIn", 42)], 0, True, False),
    ],
)
def test_the_first_rule_of_a_failure_policy_to_match_decides(rules, retries, survives, consents):
    job = workload("Job", "j", 1, 4, backoffLimit=retries, podFailurePolicy={"rules": rules})
    assert (survives_eviction(job), ignores_disruption(job)) == (survives, consents)


def test_a_job_whose_second_rule_ignores_disruption_has_opted_in(rig):
    policy = {"rules": [on_exit("FailJob", "In", 42), IGNORE_DISRUPTION]}
    assert rig.find(rig.submit(False, podFailurePolicy=policy)).movable


def test_a_ready_node_that_cannot_run_a_replica_is_neither_given_back_nor_started_on(rig):
    name = rig.submit(True, pods=1)
    rig.hold(NODES, US)
    rig.ask_to_stop(name)
    rig.await_replica(name, "stopped")
    rig.release([C], US)
    set_allocatable(rig, A, 0)
    out_of_service = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
    rig.change(B, taints=[*rig.cluster.node(B)["spec"]["taints"], out_of_service])
    set_allocatable(rig, C, 3)
    assert rig.look().down == {A, B, C}
    assert rig.hold([A, B], KEPT) == rig.release([A, B], US) == {A, B}
    with pytest.raises(StartRefusedError):
        rig.ask_to_start(name, [C])
    (failed,) = (check for check in rig.check_settings(NODES) if not check.ok)
    assert f"{C} (only 3 of its 4 GPUs are allocatable)" in failed.detail
    set_allocatable(rig, A, 4)
    assert (rig.release([A], US), A in rig.look().holds) == (set(), False)


def test_hold_labels_last_as_long_as_our_hold_and_leave_other_values_alone(rig):
    key = "k8saas.nvidia.com/ManagedByNVSentinel"

    def label(node, value):
        rig.cluster.call("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"labels": {key: value}}})

    def values():
        return [rig.cluster.node(node)["metadata"]["labels"].get(key) for node in NODES[:4]]

    with_hold_labels(rig, {key: "not valid"})
    assert "scheduler.hold_labels" in rig.check_settings(NODES)[-1].detail
    with_hold_labels(rig, {key: "false"})
    assert (rig.check_settings(NODES)[-1].ok, values()) == (True, [None] * 4)
    label(B, "false")
    label(C, "true")
    assert f"another value on {C}" in rig.check_settings(NODES)[-1].detail
    for hold in (US, KEPT):
        rig.hold(NODES[:4], hold)
        assert values() == ["false", "false", "true", "false"]
    label(NODES[3], "theirs")
    with_hold_labels(rig, {})
    rig.release(NODES[:4], KEPT)
    assert values() == [None, "false", "true", "theirs"]
    assert not any(rig.cluster.node(node)["metadata"].get("annotations") for node in NODES)


def test_a_hold_or_release_that_is_accepted_but_not_stored_is_an_error(rig):
    def freeze(node):
        patch = {"metadata": {"labels": {"frozen": ""}}, "spec": {"unschedulable": None}}
        return rig.cluster.call("PATCH", f"/api/v1/nodes/{node}", patch)["spec"].get(
            "unschedulable"
        )

    # This webhook cordons a frozen node, and gives it the taint of one rollout's hold.
    taint = "{'key': 'rollout/hold', 'value': '261225-abc', 'effect': 'NoSchedule'}"
    forced = {"/spec/taints": f"[{taint}]", "/spec/unschedulable": "true"}
    rig.cluster.mutate("freeze", "nodes", "UPDATE", "'frozen' in object.metadata.labels", forced)
    until(lambda: freeze(A))
    for call, label in ((rig.hold, KEPT), (rig.release, US)):
        with pytest.raises(SchedulerError, match="can't be updated"):
            call([A], label)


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
