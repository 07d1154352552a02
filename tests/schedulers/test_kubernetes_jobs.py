"""Test gangs, rules, notices and endings on a real control plane, under stand-in operators."""

import pytest
import yaml

from clusters import operators
from clusters.gangs import KUEUE_WORKLOAD, custom, gang, owned_by, pod, queued
from clusters.kubernetes import path_of, workload
from clusters.operators import outcome
from rollout.clock import Clock
from rollout.model.jobs import Moving
from rollout.model.rules import Rule
from rollout.model.terms import Terms
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.kubernetes.api import Api
from rollout.schedulers.kubernetes.scheduler import KubernetesScheduler

from rigs import KEPT, MOVABLE, NODES, US, Kubernetes
from sites import ONE_TRAY, states, until

A, B = NODES[:2]
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
EVERYTHING = {"match": {"namespace": "*"}, "movable": True, "restart": "0s", "end_after": "1h"}
FIRST_RELEASES_ROLE = yaml.safe_load("""
- {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [pods], verbs: [list, patch]}
- {apiGroups: [batch], resources: [jobs], verbs: [list]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [batch], resources: [jobs, jobs/status], verbs: [patch]}
""")


class Operated(Kubernetes):
    def configure(self, *rules, kubeconfig=None):
        api = Api(kubeconfig or self.cluster.kubeconfig, None)
        rules = [Rule.model_validate(rule) for rule in rules]
        self.scheduler = KubernetesScheduler(api, [], Clock(), self.read_context, rules)

    def use_first_releases_role(self, *rules):
        login = self.cluster.kubeconfig_with("first-release", FIRST_RELEASES_ROLE)
        self.configure(*rules, kubeconfig=login)

    def launch(self, *documents, pods):
        made = [self.cluster.create(document) for document in documents]
        until(lambda: sum(p["status"]["phase"] == "Running" for p in self.cluster.pods()) == pods)
        return made

    def get(self, document):
        return self.cluster.call("GET", path_of(document))

    def jobs(self):
        return {job.name.removeprefix("default/"): job for job in self.look().jobs}

    def uids(self):
        pods = (p["metadata"] for p in self.cluster.pods())
        return {each["uid"] for each in pods if "deletionTimestamp" not in each}

    def gpu_nodes(self):
        specs = (p["spec"] for p in self.cluster.pods() if p["status"]["phase"] == "Running")
        return sorted(spec["nodeName"] for spec in specs if spec["containers"][0]["resources"])

    def spent(self):
        """Count the pods that any Job has taken as failed or as done."""
        jobs = self.cluster.call("GET", "/apis/batch/v1/jobs")["items"]
        return sum(job["status"].get(key, 0) for job in jobs for key in ("failed", "succeeded"))

    def events(self, about):
        query = f"involvedObject.uid={about['metadata']['uid']},source=rollout"
        found = self.cluster.call("GET", f"/api/v1/events?fieldSelector={query}")["items"]
        return sorted(event["reason"] for event in found)


@pytest.fixture
def rig(make_kubernetes):
    cluster = make_kubernetes(NODES)
    if not cluster.controllers:
        operators.install(cluster)
    with Operated(cluster) as made:
        yield made


def notebook(name):
    return custom("Notebook", name, template={"spec": pod(name, 1)["spec"]})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "is_queued", "move"),
    [
        ("JobSet", False, "suspends JobSet/g, giving its Pods 30s, and resumes it elsewhere"),
        ("PyTorchJob", False, "suspends PyTorchJob/g,"),
        ("LeaderWorkerSet", False, "evicts LeaderWorkerSet/g/0,"),
        ("Job", True, "deactivates Kueue's Workload/job-g,"),
        slow("Job", False, "suspends Job/g,"),
        slow("TrainJob", False, "suspends TrainJob/g,"),
        slow("TFJob", False, "suspends TFJob/g,"),
        slow("MPIJob", False, "suspends MPIJob/g,"),
        slow("JobSet", True, "deactivates Kueue's Workload/jobset-g,"),
    ],
)
def test_a_gang_whose_pods_exit_0_moves_as_one_job_and_neither_completes_nor_fails(
    rig, kind, is_queued, move
):
    document = gang(kind, "g", 2, MOVABLE)
    rig.cluster.exit_code = 0
    rig.launch(queued(document) if is_queued else document, pods=2 + (kind != "Job"))
    (job,) = rig.look().jobs
    assert (job.movable, job.owner, job.on_move[: len(move)]) == (True, "default", move)
    assert job.replicas[0].nodes == sorted(set(rig.running("g").values()))
    assert job.replicas[0].may_use == set(NODES)
    destination = sorted(set(NODES) - set(job.replicas[0].nodes))[-2:]
    before = rig.uids()

    rig.hold(NODES, KEPT)
    rig.ask_to_stop(job.name)
    rig.ask_to_stop(job.name)
    rig.await_replica(job.name, "stopped")
    assert not rig.running("g")
    if kind != "LeaderWorkerSet":  # which its controller starts again, whatever we have forgotten
        moves, rig.moves = rig.moves, {}
        marked = [(each.job, each.replica, each.stop_op) for each in rig.look().marked_stops]
        assert marked == [(job.name, rig.replica, "stop-1")]
        rig.moves = moves

    rig.ask_to_start(job.name, destination)
    rig.ask_to_start(job.name, destination)
    assert rig.await_replica(job.name, "running").nodes == destination
    assert (len(rig.uids()), rig.uids() & before) == (len(before), set())
    assert (outcome(rig.get(document)), rig.spent()) == (None, 0)
    assert [rig.cluster.node(node)["spec"] for node in destination] == [{}, {}]


@pytest.mark.slow
def test_a_queued_job_started_before_kueue_has_freed_its_quota_leaves_its_old_nodes(rig):
    rig.launch(queued(gang("Job", "g", 2, MOVABLE)), pods=2)
    (job,) = rig.look().jobs
    # Kueue keeps the quota until it sees no pod of the Workload.
    last = rig.cluster.create(pod("last", 0, {KUEUE_WORKLOAD: "job-g"}, schedulerName="none"))
    rig.hold(NODES, KEPT)
    rig.ask_to_stop(job.name)
    rig.await_replica(job.name, "stopped")
    rig.ask_to_start(job.name, NODES[-2:])
    rig.cluster.call("DELETE", path_of(last))
    assert rig.await_replica(job.name, "running").nodes == NODES[-2:]


@pytest.mark.slow
def test_an_eviction_would_have_completed_the_jobs_whose_pods_exit_0(rig):
    ignoring = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    documents = [workload("Job", "j", 1, 4, podFailurePolicy=ignoring), gang("PyTorchJob", "g", 1)]
    rig.launch(*documents, pods=3)
    rig.cluster.exit_code = 0
    for name in (*rig.running("j"), *rig.running("g")):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        rig.cluster.call("POST", f"/api/v1/namespaces/default/pods/{name}/eviction", eviction)
    assert [until(lambda d=d: outcome(rig.get(d))) for d in documents] == ["Complete", "Succeeded"]


def test_a_leader_with_no_gpu_is_not_evicted_from_under_its_workers(rig):
    document = gang("LeaderWorkerSet", "g", 1)
    document["spec"]["replicas"] = 2
    (driver,) = rig.launch(document, pod("driver", 0), pods=5)[1:]
    rig.launch(owned_by(driver, workload("StatefulSet", "executor", 1, 4)), pods=6)
    before = rig.uids()
    rig.hold(NODES, US)
    jobs = rig.jobs()
    assert sorted(jobs) == ["LeaderWorkerSet/g/0", "LeaderWorkerSet/g/1", "Pod/driver"]
    assert not any(job.movable for job in jobs.values())
    assert (rig.look().leaving, rig.uids()) == ({}, before)


def test_kueues_workload_joins_pods_whose_owners_we_do_not_read(rig):
    ray_job, ray_cluster = rig.launch(custom("RayJob", "r"), custom("RayJob", "its-pods"), pods=0)
    sets = [{"count": 2, "template": {"spec": pod("any", 4)["spec"]}}]
    queue = custom("Workload", "ray", queueName="main", active=True, podSets=sets)
    pods = [
        owned_by(ray_cluster, pod(name, gpus, MOVABLE | {KUEUE_WORKLOAD: "ray"}))
        for name, gpus in (("head", 0), ("worker", 4))
    ]
    for name in ("one", "two"):
        pods.append(pod(name, 4, MOVABLE))
        pods[-1]["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] = "plain"
    plain = queue | {"metadata": {"name": "plain"}}
    rig.launch(owned_by(ray_job, queue), plain, *pods, pods=4)
    jobs = rig.jobs()
    assert {name: job.movable for name, job in jobs.items()} == {
        "RayJob/r": True,
        "Workload/plain": False,
    }
    rig.ask_to_stop("default/RayJob/r")
    assert [rig.get(each)["spec"]["active"] for each in (queue, plain)] == [False, True]
    rig.end("default/Workload/plain")
    until(lambda: not rig.running("one") and not rig.running("two"))


def test_a_suspension_that_kubernetes_does_not_store_is_an_error(rig):
    (job,) = rig.launch(gang("TFJob", "old-operator", 1, MOVABLE), pods=2)
    is_old = "object.metadata.name == 'old-operator'"
    rig.cluster.mutate("prune", "tfjobs", "UPDATE", is_old, {"/spec/runPolicy": "{'old': true}"})
    until(lambda: "runPolicy" in rig.cluster.call("PATCH", path_of(job), {})["spec"])
    with pytest.raises(SchedulerError, match=r"drops its `spec\.runPolicy\.suspend`"):
        rig.ask_to_stop("default/TFJob/old-operator")
    assert rig.find("default/TFJob/old-operator").replicas[0].state == "running"
    assert rig.get(job)["metadata"]["annotations"] == MOVABLE


def test_a_gang_is_steered_to_its_new_nodes_though_others_are_free(rig):
    rig.launch(gang("JobSet", "a", 1, MOVABLE), gang("PyTorchJob", "b", 1, MOVABLE), pods=4)
    names = {f"default/{replica}": replica for replica in ("JobSet/a", "PyTorchJob/b")}
    destinations = sorted(set(NODES) - rig.cluster.busy_nodes())[-2:]
    for name in names:
        rig.ask_to_stop(name)
    for (name, rig.replica), node in zip(names.items(), destinations, strict=True):
        rig.await_replica(name, "stopped")
        rig.ask_to_start(name, [node])
    until(lambda: len(rig.gpu_nodes()) == 2)
    assert rig.gpu_nodes() == destinations


def test_the_reason_why_a_started_job_is_not_placed_is_shown(rig):
    rig.launch(queued(gang("Job", "q", 2, MOVABLE)), pods=2)
    rig.launch(gang("PyTorchJob", "p", 2, MOVABLE), pods=5)
    rig.hold(NODES, KEPT)
    for name in ("Job/q", "PyTorchJob/p"):
        rig.ask_to_stop(f"default/{name}")
    for rig.replica, node, why in (
        ("PyTorchJob/p", A, "Insufficient"),
        ("Job/q", B, "topology fits"),
    ):
        name = f"default/{rig.replica}"
        rig.await_replica(name, "stopped")
        until(lambda node=node: node not in rig.cluster.busy_nodes())
        rig.ask_to_start(name, [node])
        until(lambda n=name, why=why: why in (rig.await_replica(n, "starting").waits_because or ""))


def test_a_job_that_turns_unready_long_after_its_start_is_not_taken_to_be_restarting(rig):
    rig.launch(workload("Job", "j", 1, 4, MOVABLE | {"rollout/restart": "1h"}), pods=1)
    assert rig.await_replica("default/Job/j", "starting").starting_for < 3600
    name = rig.cluster.pods()[0]["metadata"]["name"]
    unready = [{"type": "Ready", "status": "False"}]
    status = {"startTime": "2020-01-01T00:00:00Z", "conditions": unready}
    rig.cluster.call("PATCH", f"/api/v1/namespaces/default/pods/{name}/status", {"status": status})
    until(lambda: rig.await_replica("default/Job/j", "starting").starting_for is None)


def test_what_cannot_be_suspended_and_could_complete_is_never_movable(rig):
    (ray,) = rig.launch(custom("RayJob", "r"), pods=0)
    job = workload("Job", "child", 1, 4, MOVABLE, backoffLimit=6)
    rig.launch(owned_by(ray, job), pod("bare", 1, MOVABLE), pods=2)
    rig.overrides["default/RayJob/r"] = Terms()
    jobs = rig.jobs()
    assert {name: (job.movable, job.can_restart) for name, job in jobs.items()} == {
        "RayJob/r": (False, False),
        "Pod/bare": (False, False),
    }
    assert "would complete or fail" in jobs["RayJob/r"].fixed_because
    suggested = jobs["Pod/bare"].suggested_rule
    assert suggested == "{match: {namespace: default, kind: Pod}, end_after: 24h}"
    rig.configure(yaml.safe_load(suggested))
    bare = rig.jobs()["Pod/bare"]
    assert (bare.end_after, bare.suggested_rule) == (24 * 3600, None)

    for name in jobs:
        rig.end(f"default/{name}")
    until(lambda: not rig.jobs())
    assert (rig.get(job)["spec"]["suspend"], rig.spent()) == (True, 0)


def test_the_first_rule_that_matches_applies_and_no_other_job_is_touched(rig):
    labelled = gang("PyTorchJob", "labelled", 1)
    labelled["metadata"]["labels"] = {"tier": "spot-1"}
    rig.launch(queued(gang("Job", "queued", 1), "night"), pods=1)
    rig.launch(labelled, gang("TrainJob", "train", 1), workload("Deployment", "d", 1, 1), pods=6)
    rig.launch(gang("Job", "other", 1), pods=7)
    rig.configure(
        {"match": {"namespace": "team-*"}, "movable": True},
        {"match": {"kind": "Deployment"}},
        {"match": {"labels": {"tier": "spot*"}}, "movable": True, "restart": "7m"},
        {"match": {"queue": "night"}, "end_after": "2h"},
        {"match": {"kind": ["TrainJob", "Deployment"]}, "movable": True},
    )
    jobs = {name.partition("-")[0]: job for name, job in rig.jobs().items()}
    assert {name: (job.rule and job.rule[:6], job.movable) for name, job in jobs.items()} == {
        "ReplicaSet/d": ("rule 2", False),
        "PyTorchJob/labelled": ("rule 3", True),
        "Job/queued": ("rule 4", False),
        "TrainJob/train": ("rule 5", True),
        "Job/other": (None, False),
    }
    assert (jobs["PyTorchJob/labelled"].restart, jobs["Job/queued"].end_after) == (420, 7200)
    with pytest.raises(SchedulerError, match="will not stop"):
        rig.ask_to_stop("default/Job/other")
    rig.moves.clear()
    assert jobs["Job/other"].suggested_rule == "{match: {namespace: default}, movable: true}"
    rig.configure(yaml.safe_load(jobs["Job/other"].suggested_rule))
    assert all(job.movable and not job.suggested_rule for job in rig.look().jobs)


def test_a_jobs_own_words_win_over_a_rule_and_an_override_wins_over_them(rig):
    words = {
        "ours": {"rollout/movable": "false", SAFE_TO_EVICT: "true"},
        "autoscaler": {SAFE_TO_EVICT: "false"},
        "karpenter": {"karpenter.sh/do-not-disrupt": "true"},
        "volcano": {"volcano.sh/preemptable": "false"},
        "only-us": {"rollout/movable": "true", SAFE_TO_EVICT: "false"},
        "safe": {SAFE_TO_EVICT: "true"},
        "preemptable": {"volcano.sh/preemptable": "true"},
        "silent": {},
    }
    rig.launch(*(workload("Job", name, 1, 1, notes) for name, notes in words.items()), pods=8)

    def those(are):
        return {name.removeprefix("Job/") for name, job in rig.jobs().items() if are(job)}

    consenting = {"only-us", "safe", "preemptable"}
    assert those(lambda job: job.movable) == consenting
    assert those(lambda job: job.suggested_rule) == {"silent"}
    assert f'`{SAFE_TO_EVICT}: "false"`' in rig.jobs()["Job/autoscaler"].fixed_because
    rig.configure({"match": {"namespace": "*"}})
    assert those(lambda job: job.movable) == consenting
    rig.configure(EVERYTHING)
    assert those(lambda j: j.movable) == those(lambda j: j.end_after) == {*consenting, "silent"}
    refusing = {"metadata": {"annotations": {"rollout/movable": "false"}}}
    rig.cluster.call("PATCH", "/api/v1/namespaces/default", refusing)
    assert those(lambda job: job.movable) == {"only-us"}
    rig.overrides |= {f"default/Job/{name}": Terms() for name in words}
    assert those(lambda job: job.movable) == set(words)


def test_a_notice_is_written_once_restarts_nothing_and_is_removed(rig):
    documents = [gang("JobSet", "set", 1), notebook("nb"), workload("Deployment", "d", 2, 1)]
    job_set, *_ = rig.launch(*documents, workload("StatefulSet", "s", 1, 1), pod("p", 1), pods=7)
    before, (spared, *names) = rig.uids(), sorted(rig.jobs(), key=lambda n: "Replica" not in n)
    for notice in ("first", "second", "second"):
        for name in names:
            rig.tell_owner(f"default/{name}", notice)
    notices = {name: job.notice for name, job in rig.jobs().items()}
    assert notices == dict.fromkeys(names, "second") | {spared: None}
    assert rig.get(job_set)["metadata"]["annotations"] == {"rollout/notice": "second"}
    assert rig.events(job_set) == ["NodesWanted"] * 2
    assert "annotations" not in rig.get(documents[1])["metadata"]
    for name in (*names, "Job/gone"):
        rig.tell_owner(f"default/{name}", "")
    assert ({job.notice for job in rig.look().jobs}, rig.uids()) == ({None}, before)


def test_an_ended_job_is_kept_for_its_owner_and_is_not_taken_for_a_move(rig):
    rig.cluster.exit_code = 0
    (in_queue,) = rig.launch(queued(gang("Job", "q", 1)), pods=1)
    documents = [gang("JobSet", "set", 1), notebook("nb"), workload("StatefulSet", "s", 1, 1)]
    job_set, book, server, _ = rig.launch(*documents, pod("p", 1), pods=6)
    names = [job.name for job in rig.look().jobs]
    for name in names * 2:
        rig.end(name)
    until(lambda: not rig.cluster.pods())
    for name in names:
        rig.end(name)
    assert (rig.look().jobs, rig.look().marked_stops, rig.spent()) == ([], [], 0)
    assert [outcome(rig.get(each)) for each in (in_queue, job_set)] == [None, None]
    assert rig.get(custom("Workload", "job-q"))["spec"]["active"] is False
    assert "kubeflow-resource-stopped" in rig.get(book)["metadata"]["annotations"]
    assert "scale it back to 1" in rig.get(server)["metadata"]["annotations"]["rollout/ended"]
    assert "new firmware" in rig.get(job_set)["metadata"]["annotations"]["rollout/ended"]
    assert rig.events(job_set) == ["Ended"]

    rig.cluster.call("PATCH", path_of(job_set), {"spec": {"suspend": False}})
    until(lambda: "JobSet/set" in rig.jobs())
    assert "annotations" not in rig.get(job_set)["metadata"]


def test_a_job_is_not_ended_if_that_would_lose_its_volumes_or_not_last(rig):
    policy = {"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}}
    rig.launch(
        workload("StatefulSet", "s", 1, 1, **policy), gang("LeaderWorkerSet", "g", 1), pods=3
    )
    rig.configure({"match": {"namespace": "*"}, "end_after": "1h"})
    before = rig.uids()
    for name, why in (("StatefulSet/s", "its volumes"), ("LeaderWorkerSet/g/0", "start again")):
        assert rig.jobs()[name].end_after is None
        with pytest.raises(SchedulerError, match=why):
            rig.end(f"default/{name}")
    assert rig.uids() == before


def test_an_owners_answer_is_only_for_the_job_that_was_there_and_could_be_ended(rig, make_site):
    site = make_site(6, profile=ONE_TRAY, has_scheduler=False)
    site.configure(scheduler={"kind": "kubernetes", "kubeconfig": str(rig.cluster.kubeconfig)})
    site.load()
    policy = {"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}}
    jobs = [workload("Job", name, 1, 4) for name in ("ended", "moved")]
    rig.launch(*jobs, workload("StatefulSet", "s", 1, 4, **policy), pods=3)

    def answers():
        listed = {each["name"].split("/")[-1]: each for each in site.ok("job", "list")["jobs"]}
        keys = ("movable", "ready_to_end", "override")
        return {name: [key for key in keys if job[key]] for name, job in listed.items()}

    site.ok("job", "ready", "ended", "--end")
    site.ok("job", "ready", "moved")
    refused = site("job", "ready", "s", "--end")
    assert refused.code != 0
    assert "would lose its volumes" in refused.err
    assert answers() == {
        "ended": ["ready_to_end", "override"],
        "moved": ["movable", "override"],
        "s": [],
    }
    for job in jobs:
        rig.cluster.call("DELETE", f"{path_of(job)}?propagationPolicy=Background")
    until(lambda: len(rig.cluster.pods()) == 1)
    rig.launch(*jobs, pods=3)
    assert answers() == {"ended": [], "moved": [], "s": []}


def test_a_gang_whose_leader_is_on_another_jobs_tray_is_listed_as_in_the_way(rig, make_site):
    site = make_site(6, profile=ONE_TRAY, has_scheduler=False)
    site.configure(scheduler={"kind": "kubernetes", "kubeconfig": str(rig.cluster.kubeconfig)})
    rig.launch(workload("Job", "host", 1, 4, MOVABLE), pods=1)
    (node,) = rig.gpu_nodes()
    guest = gang("PyTorchJob", "guest", 1, MOVABLE)
    leader = guest["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]
    leader["nodeSelector"] = {"kubernetes.io/hostname": node}
    rig.launch(guest, pods=3)
    listed = {job["name"]: job["fixed_because"] for job in site.load().ok("job", "list")["jobs"]}
    assert listed["default/Job/host"] is None
    assert f"leader on {node}" in listed["default/PyTorchJob/guest"]


def test_a_job_that_its_owner_suspends_is_not_ours_to_resume(rig):
    (job,) = rig.launch(gang("PyTorchJob", "g", 1, MOVABLE), pods=2)
    rig.linger()
    rig.cluster.call("PATCH", path_of(job), {"spec": {"runPolicy": {"suspend": True}}})
    rig.ask_to_stop("default/PyTorchJob/g")
    rig.cluster.slow_to_end.clear()
    until(lambda: not rig.jobs())
    with pytest.raises(SchedulerError, match="no longer has"):
        rig.ask_to_start("default/PyTorchJob/g", [A])
    assert rig.get(job)["metadata"]["annotations"] == MOVABLE


def test_under_the_first_releases_role_gangs_are_waited_for_and_plain_jobs_still_move(rig):
    rig.launch(queued(gang("Job", "q", 1, MOVABLE)), pods=1)
    gangs = [gang(kind, kind.lower(), 1) for kind in ("JobSet", "PyTorchJob", "LeaderWorkerSet")]
    plain = [workload(kind, kind.lower(), 1, 1, MOVABLE) for kind in ("Job", "StatefulSet")]
    rig.launch(*gangs, *plain, workload("Deployment", "web", 1, 0), pods=10)
    rig.use_first_releases_role(EVERYTHING)
    rig.hold(NODES, US)
    assert len(rig.state().leaving) == 1
    jobs = rig.jobs()
    assert {name for name, job in jobs.items() if job.movable} == {
        "Job/job",
        "StatefulSet/statefulset",
    }
    for name, resource in {
        "JobSet/jobset": "jobsets.jobset.x-k8s.io",
        "PyTorchJob/pytorchjob": "pytorchjobs.kubeflow.org",
        "LeaderWorkerSet/leaderworkerset/0": "leaderworkersets.leaderworkerset.x-k8s.io",
        "Job/q": "workloads.kueue.x-k8s.io",
    }.items():
        assert f"may not list {resource}" in jobs[name].fixed_because
        assert (jobs[name].end_after, jobs[name].suggested_rule) == (None, None)
    rig.tell_owner("default/JobSet/jobset", "soon")
    assert rig.jobs()["JobSet/jobset"].notice == "soon"
    (rights,) = rig.check_settings(NODES)
    assert (rights.ok, "list workloads.kueue.x-k8s.io" in rights.detail) == (False, True)
    rig.configure()
    assert [check.ok for check in rig.check_settings(NODES)] == [True]


def test_a_suspended_job_is_not_forgotten_when_we_lose_the_right_to_read_it(rig):
    rig.launch(gang("PyTorchJob", "g", 1, MOVABLE), pods=2)
    rig.ask_to_stop(name := "default/PyTorchJob/g")
    until(lambda: not rig.cluster.pods())
    rig.use_first_releases_role()
    assert rig.find(name).replicas[0].state == "stopped"
    with pytest.raises(SchedulerError, match="may not list pytorchjobs"):
        rig.ask_to_start(name, [A])


@pytest.mark.slow
def test_the_first_releases_overrides_apply_and_its_moves_are_finished(rig):
    document = gang("JobSet", "g", 1)
    ignoring = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    document["spec"]["replicatedJobs"][1]["template"]["spec"]["podFailurePolicy"] = ignoring
    rig.launch(document, gang("LeaderWorkerSet", "l", 1), pods=4)
    # That release named a job after its pods' nearest owner, and stopped it by evicting them.
    name, rig.replica = "default/Job/g-worker-0", "Job/g-worker-0"
    assert not rig.jobs()["LeaderWorkerSet/l/0"].movable
    rig.overrides["default/StatefulSet/l-0"] = Terms()
    assert rig.jobs()["LeaderWorkerSet/l/0"].movable

    rig.use_first_releases_role()
    rig.cluster.call("PATCH", "/api/v1/namespaces/default", {"metadata": {"annotations": MOVABLE}})
    destination = sorted(set(NODES) - rig.cluster.busy_nodes())[-1:]
    rig.hold(NODES, KEPT)
    rig.moves[name, rig.replica] = Moving("stop-1")
    (worker,) = (name for name in rig.running("g") if "worker" in name)
    mark = {"metadata": {"annotations": {"rollout/stopped": "stop-1"}}}
    rig.cluster.call("PATCH", f"/api/v1/namespaces/default/pods/{worker}", mark)
    rig.await_replica(name, "stopped")
    assert rig.jobs()["JobSet/g"].fixed_because == "is being moved"
    rig.ask_to_start(name, destination)
    assert rig.await_replica(name, "running").nodes == destination
    rig.moves.clear()
    rig.configure()
    assert (rig.jobs()["JobSet/g"].movable, outcome(rig.get(document))) == (True, None)


def test_a_node_maintenance_is_someone_elses_hold_and_keeps_our_cordon_until_it_ends(rig):
    rig.hold([A, B], US)
    request = rig.cluster.create(custom("NodeMaintenance", "nic", nodeName=A, requestorID="net"))
    assert rig.look().holds == {A: "NodeMaintenance nic", B: US}
    rig.release([A, B], US)
    rig.release([A], "NodeMaintenance nic")
    assert rig.look().holds == {A: "NodeMaintenance nic"}
    assert rig.cluster.node(A)["spec"] == {"unschedulable": True}
    rig.cluster.call("DELETE", path_of(request))
    assert rig.look().holds == {}
    node = rig.cluster.node(A)
    assert (node["spec"], node["metadata"].get("annotations")) == ({}, None)


def test_slinkys_pods_are_never_touched_and_doctor_says_to_use_slurm(rig):
    (node_set,) = rig.launch(custom("NodeSet", "slurm"), pods=0)
    rig.launch(owned_by(node_set, pod("gpu", 4)), owned_by(node_set, pod("cpu", 0)), pods=2)
    rig.configure(EVERYTHING)
    job = rig.jobs()["NodeSet/slurm"]
    assert (job.movable, job.end_after, "`kind: slurm`" in job.fixed_because) == (False, None, True)
    (failed,) = (check for check in rig.check_settings(NODES) if not check.ok)
    assert "Use `kind: slurm`" in failed.detail
    assert all(check.ok for check in rig.check_settings(["elsewhere"]))


@pytest.mark.slow
def test_a_whole_rollout_moves_gangs_that_never_mention_it(rig, make_site):
    site = make_site(6, profile=ONE_TRAY, speed=300, has_scheduler=False)
    rules = [{"match": {"namespace": "default"}, "movable": True, "restart": "1m"}]
    label = {"k8saas.nvidia.com/ManagedByNVSentinel": "false"}
    settings = {"kubeconfig": str(rig.cluster.kubeconfig), "rules": rules, "hold_labels": label}
    site.couple(rig.cluster, kind="kubernetes", **settings).load().serve()
    rig.cluster.exit_code = 0
    rig.cluster.add_node("login", 0)
    rig.change("login", taints=[{"key": "login", "effect": "NoSchedule"}])
    documents = [gang("JobSet", "set", 2), gang("PyTorchJob", "torch", 1)]
    for template in (
        documents[0]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"],
        documents[1]["spec"]["pytorchReplicaSpecs"]["Master"]["template"],
    ):
        template["spec"]["nodeSelector"] = {"kubernetes.io/hostname": "login"}
        template["spec"]["tolerations"] = [{"key": "login", "operator": "Exists"}]
    documents += rig.launch(queued(gang("Job", "queued", 1)), pods=1)
    rig.launch(*documents[:2], pods=6)
    assert [job["movable"] for job in site.ok("job", "list")["jobs"]] == [True] * 3

    result = site.roll_out(waves=[1, "100%"], limits={"pods_out": 3})
    assert set(states(result).values()) == {"upgraded"}
    assert {event["job"] for event in site.events(result.json["id"], "replica_stop")} == {
        "default/JobSet/set",
        "default/PyTorchJob/torch",
        "default/Job/queued",
    }
    assert [len(rig.running(name)) for name in ("set", "torch", "queued")] == [3, 2, 1]
    assert ([outcome(rig.get(each)) for each in documents], rig.spent()) == ([None] * 3, 0)
    until(lambda: not any(rig.cluster.node(node)["spec"] for node in NODES))
    assert all(len(rig.cluster.node(node)["metadata"]["labels"]) == 1 for node in NODES)
    site.assert_clean()
