"""Wrap each scheduler, with six nodes, in one test interface.

A rig also plays the scheduler's other users: `compete` queues a rival job, `hold_as_another` holds
a node, and `linger` delays a job's stop until the function that it returns is called.
"""

import shlex
from contextlib import ExitStack
from dataclasses import replace

import aiohttp
import pytest

from clusters.kubernetes import workload
from clusters.slurm_releases import RELEASES
from rollout.clock import Clock
from rollout.files.site import SchedulerSettings
from rollout.model.jobs import Moving, SchedulerContext
from rollout.schedulers.http import HttpScheduler
from rollout.schedulers.kubernetes.api import Api
from rollout.schedulers.kubernetes.scheduler import KubernetesScheduler
from rollout.schedulers.slurm.scheduler import SlurmScheduler

from fleets import job
from sites import background_loop, until

NODES = [f"pod-0{n}-c01" for n in range(1, 7)]
US, KEPT = "rollout:261225-abc", "rollout:261225-abc/reserved"
MOVABLE = {"rollout/movable": "true", "rollout/restart": "0s"}

# `make test` uses one release of Slurm, and `make test-slow` the others.
# Seconds. With much less, Slurm takes healthy nodes down on a busy machine.
SLURMD_TIMEOUT = 15
SLURMS = [pytest.param(each, marks=[pytest.mark.slow] * (each != "24.11")) for each in RELEASES]


class Rig(ExitStack):
    """A rig calls its scheduler's async methods as plain ones."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.moves, self.overrides = cluster, {}, {}
        self.run = self.enter_context(background_loop())
        self.scheduler = self.run(self.connect())

    async def read_context(self):
        return SchedulerContext(dict(self.overrides), dict(self.moves))

    def __getattr__(self, name):
        return lambda *arguments: self.run(getattr(self.scheduler, name)(*arguments))

    def look(self):
        """Read the state, advance pending work as a worker does, and read the state again."""
        self.state()
        self.advance_pending()
        return self.state()

    def find(self, name):
        return next((each for each in self.look().jobs if each.name == name), None)

    def await_replica(self, name, state):
        def replica():
            found = self.find(name)
            return found and found.replicas[0].state == state and found.replicas[0]

        return until(replica, 60)

    def ask_to_stop(self, name, op="stop-1"):
        self.replica = self.find(name).replicas[0].name
        self.moves.setdefault((name, self.replica), Moving(op))
        self.stop(op, name, self.replica)

    def ask_to_start(self, name, nodes, op="start-1"):
        self.moves[name, self.replica] = replace(self.moves[name, self.replica], is_placed=True)
        self.start(op, name, self.replica, [node[:6] for node in nodes], nodes, US)


class Http(Rig):
    async def connect(self):
        session = aiohttp.ClientSession()
        self.callback(lambda: self.run(session.close()))
        return HttpScheduler(session, self.cluster.emulated.url, None, self.read_context)

    def submit(self, movable):
        self.cluster.do(
            lambda: self.cluster.scheduler.submit(job("j", "pod-01 pod-02", movable=movable))
        )
        return "j"

    def compete(self):
        self.cluster.scheduler.queue.append(job("rival", "pod-01"))

    def hold_as_another(self, node):
        self.cluster.scheduler.holds[node] = "technician"

    def lift_as_another(self, node):
        del self.cluster.scheduler.holds[node]

    def linger(self):
        scheduler, held_back = self.cluster.scheduler, []
        scheduler._vacate, vacate = held_back.append, scheduler._vacate

        def let_go():
            until(lambda: self.cluster.do(lambda: held_back))
            self.cluster.do(lambda: vacate(held_back[0]))

        return let_go


class Slurm(Rig):
    SAVES = (
        "save() { until [ ! -e linger ]; do sleep 0.1; done; scontrol update job=$SLURM_JOB_ID "
        'comment="$(squeue -h -j $SLURM_JOB_ID -o %k) rollout:checkpointed"; }; '
        "trap save USR1; touch up; while :; do sleep 0.1; done"
    )

    def __init__(self, cluster, **settings):
        self.settings = settings
        super().__init__(cluster)

    async def connect(self):
        settings = {"command_prefix": self.cluster.prefix, "agent_answers_within": "5s"}
        settings |= self.settings
        return SlurmScheduler(
            SchedulerSettings(kind="slurm", **settings), Clock(), self.read_context
        )

    def submit(self, movable, *options):
        comment = "rollout:movable signal=B:USR1 restart=0s" if movable else "mine"
        number = self.cluster.submit("-N2", f"--comment={comment}", *options, "--wrap", self.SAVES)
        until((self.cluster.work / "up").exists)
        return number

    def compete(self):
        self.cluster.submit("-N1", "--wrap", "sleep 999")

    def hold_as_another(self, node):
        self.scontrol(f"update nodename={node} state=drain reason='fan | State=IDLE'")

    def lift_as_another(self, node):
        self.scontrol(f"update nodename={node} state=resume")

    def linger(self):
        (self.cluster.work / "linger").touch()
        return (self.cluster.work / "linger").unlink

    def show(self, job, *fields):
        """Return these fields of squeue for one job, with a space between them."""
        listed = ",".join(f"{field}: " for field in fields)
        return self.cluster.run("squeue", "-h", "-t", "all", "-j", job, "-O", listed)

    def scontrol(self, command):
        return self.cluster.run("scontrol", *shlex.split(command))


class Kubernetes(Rig):
    async def connect(self):
        return KubernetesScheduler(
            Api(self.cluster.kubeconfig, None), [], Clock(), self.read_context
        )

    def submit(self, movable, kind="Job", name="j", pods=2, gpus=4, **spec):
        self.cluster.create(workload(kind, name, pods, gpus, MOVABLE if movable else {}, **spec))
        until(lambda: len(self.running(name)) >= pods)
        return f"default/{kind}/{name}"

    def running(self, name):
        pods = (
            p for p in self.cluster.pods() if p["metadata"].get("labels", {}).get("app") == name
        )
        return {
            p["metadata"]["name"]: p["spec"]["nodeName"]
            for p in pods
            if p["status"]["phase"] == "Running"
        }

    def compete(self):
        self.cluster.create(workload("Job", "rival", 1, 4))

    def change(self, node, **spec):
        self.cluster.call("PATCH", f"/api/v1/nodes/{node}", {"spec": spec})

    def hold_as_another(self, node):
        self.change(node, unschedulable=True)

    def lift_as_another(self, node):
        self.change(node, unschedulable=None, taints=None)

    def linger(self):
        self.cluster.slow_to_end.update(NODES)
        return self.cluster.slow_to_end.clear
