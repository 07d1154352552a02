"""Emulate a scheduler behind the `http` interface. It tracks jobs by node."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from rollout.emulator.hardware import Pod, Tray, World
from rollout.emulator.record import Violation
from rollout.model.jobs import CHECKPOINT_SECONDS, Job
from rollout.model.values import format_duration

Body = dict[str, Any]

_FOR_REPAIR = "site:repair"


@dataclass
class ReplicaRun:
    """This is the state of one replica."""

    job: Job
    name: str
    gpus: int | None
    state: str = "running"
    pods: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    stops: int = 0
    started_at: float = 0.0
    interrupted_at: float = -math.inf
    waits_because: str | None = None


class Scheduler:
    def __init__(self, world: World, pods: dict[str, Pod], in_use: bool) -> None:
        """Start with no jobs. Unless it is `in_use`, touching an unheld node is no violation."""
        self._world = world
        self._pods = pods
        self._trays = {tray.name: tray for pod in pods.values() for tray in pod.trays}
        self._in_use = in_use
        self._busy: dict[str, ReplicaRun] = {}
        self._operations: set[str] = set()
        self._ends_at: dict[str, float] = {}
        self.replicas: dict[str, list[ReplicaRun]] = {}
        self.holds: dict[str, str] = {}
        self.queue: list[Job] = []  # each takes the first pod that it finds free
        self.notices: dict[str, str] = {}  # by job
        self.ended: list[str] = []  # the jobs that it was asked to end
        self.outages: list[dict[str, object]] = []  # each replica's stops and interruptions
        self.cannot_place: str | None = None  # if set, why each replica that is started must wait
        self.lacks: set[str] = set()  # the optional routes that it doesn't have
        self.answers = True
        # Each stop whose pods have not restarted since, with their counts of restarts at the time.
        self._stops: list[tuple[str, dict[str, int]]] = []
        self._wasted: list[str] = []

    @property
    def stopped_for_nothing(self) -> list[str]:
        """Name a replica for each stop after which none of its pods was restarted."""
        return self._wasted + [name for name, pods in self._stops if self._is_unchanged(pods)]

    def _restarts(self, pod: str) -> int:
        own = self._pods[pod]
        return sum(t.power_changes for t in own.trays) + sum(leaf.restarts for leaf in own.leaves)

    def _is_unchanged(self, pods: dict[str, int]) -> bool:
        return all(self._restarts(pod) == restarts for pod, restarts in pods.items())

    def has_job(self, node: str) -> bool:
        return node in self._busy

    def is_unheld(self, node: str) -> bool:
        return self._in_use and node not in self.holds

    def submit(self, job: Job) -> None:
        """Run a job at once on the pods that it names."""
        self.replicas[job.name] = []
        for replica in job.replicas:
            running = ReplicaRun(job, replica.name, replica.gpus)
            nodes = []
            for pod in map(self._pods.__getitem__, replica.pods):
                gpus = (
                    replica.gpus // len(replica.pods) if replica.gpus else pod.platform.gpus_needed
                )
                nodes += self._free_nodes(pod)[: -(-gpus // pod.platform.gpus_per_tray)]
            self._occupy(running, replica.pods, nodes)
            self.replicas[job.name].append(running)
        if job.ends_in is not None:
            self._ends_at[job.name] = self._world.timeline.now + job.ends_in
            self._world.timeline.after(job.ends_in, lambda: self.end(job.name))

    def end(self, job: str) -> None:
        self.notices.pop(job, None)
        self._ends_at.pop(job, None)
        for replica in self.replicas.pop(job, []):
            self._vacate(replica)

    def interrupt(self, node: str, repair_takes: float) -> bool:
        """Restart the replica on a node at once, and return False if it was not training.

        While the node is being repaired, a spare tray of its pod takes its place. If there is none,
        the node is used again as it is.
        """
        replica = self._busy[node]
        if replica.state != "running":
            return False
        self._world.record.counts["interruptions"] += 1
        replica.interrupted_at = self._world.timeline.now
        self._record_outage(replica, "interrupted")
        spare = next(iter(self._free_nodes(self._trays[node].pod)), None)
        if repair_takes and spare and node not in self.holds:
            del self._busy[node]
            self._occupy(replica, replica.pods, [spare if n == node else n for n in replica.nodes])
            self.holds[node] = _FOR_REPAIR
            self._world.timeline.after(repair_takes, lambda: self._repaired(node))
        self._begin_starting(replica)
        return True

    def _record_outage(self, replica: ReplicaRun, why: str) -> None:
        t = round(self._world.timeline.now, 1)
        self.outages.append({"t": t, "job": replica.job.name, "replica": replica.name, "why": why})

    def _repaired(self, node: str) -> None:
        if self.holds.get(node) == _FOR_REPAIR:
            del self.holds[node]

    async def handle(self, request: web.BaseRequest, path: str) -> web.Response:
        if not self.answers:
            raise web.HTTPServiceUnavailable
        if (request.method, path) == ("GET", "/state"):
            return web.json_response(self._state())
        if (request.method, path) == ("POST", "/query") and path not in self.lacks:
            return web.json_response(self._state_of((await request.json())["nodes"]))
        verbs = {"/hold": self._hold, "/release": self._release}
        verbs |= {"/stop": self._stop, "/start": self._start}
        verbs |= {"/notice": self._notice, "/end": self._end}
        if request.method != "POST" or path not in verbs.keys() - self.lacks:
            raise web.HTTPNotFound
        try:
            body = await request.json()
            if "op" not in body or body["op"] not in self._operations:
                verbs[path](body)
                self._operations.update([body["op"]] if "op" in body else [])
        except (ValueError, KeyError, TypeError) as error:
            raise web.HTTPBadRequest(text=f"bad request: {error!r}") from None
        self._run_queue()
        return web.json_response({})

    def _state(self) -> Body:
        self._run_queue()
        jobs = []
        for name, replicas in self.replicas.items():
            job = replicas[0].job.model_dump(mode="json", exclude_none=True)
            if name in self._ends_at:
                job["ends_in"] = format_duration(self._ends_at[name] - self._world.timeline.now)
            job["notice"] = self.notices.get(name)
            job["replicas"] = [
                {"name": r.name, "state": r.state, "pods": r.pods, "nodes": r.nodes, "gpus": r.gpus}
                | {"waits_because": r.waits_because, "starting_for": self._starting_for(r)}
                for r in replicas
            ]
            jobs.append(job)
        down = [name for name, tray in self._trays.items() if not tray.booted]
        takes_queries = "/query" not in self.lacks
        return {"jobs": jobs, "holds": self.holds, "down": down, "takes_queries": takes_queries}

    def _state_of(self, nodes: list[str]) -> Body:
        self._run_queue()
        on: dict[str, dict[str, Body]] = defaultdict(dict)  # by job and replica
        for node in filter(self._busy.__contains__, nodes):
            run = self._busy[node]
            replica = {"name": run.name, "state": run.state, "nodes": []}
            on[run.job.name].setdefault(run.name, replica)["nodes"].append(node)
        return {
            "jobs": [{"name": job, "replicas": list(its.values())} for job, its in on.items()],
            "holds": {node: self.holds[node] for node in nodes if node in self.holds},
            "down": [n for n in nodes if n in self._trays and not self._trays[n].booted],
        }

    def _starting_for(self, replica: ReplicaRun) -> str | None:
        since = self._world.timeline.now - replica.started_at
        return format_duration(since) if replica.state == "starting" else None

    def _hold(self, body: Body) -> None:
        holder = body["holder"].removesuffix("/reserved")
        for tray in [self._trays[node] for node in body["nodes"]]:
            if self.holds.get(tray.name, holder).removesuffix("/reserved") == holder:
                self.holds[tray.name] = body["holder"]

    def _release(self, body: Body) -> None:
        for tray in [self._trays[node] for node in body["nodes"]]:
            if self.holds.get(tray.name) == body["holder"]:
                del self.holds[tray.name]
                if not tray.is_healthy:
                    tray.violate(Violation.UNVERIFIED_NODE_RELEASED)

    def _notice(self, body: Body) -> None:
        self.notices.pop(body["job"], None)
        if body["notice"] and body["job"] in self.replicas:
            self.notices[body["job"]] = body["notice"]

    def _end(self, body: Body) -> None:
        if (job := body["job"]) in self.replicas:
            self.ended.append(job)
            self._world.timeline.after(CHECKPOINT_SECONDS, lambda: self.end(job))

    def _replica(self, body: Body) -> ReplicaRun:
        for replica in self.replicas.get(body["job"], []):
            if replica.name == body["replica"]:
                return replica
        raise web.HTTPNotFound(text="no such replica")

    def _stop(self, body: Body) -> None:
        replica = self._replica(body)
        if replica.state in ("stopping", "stopped"):
            return
        self._world.record.counts["free_stops"] += replica.state == "starting"
        replica.state = "stopping"
        replica.stops += 1
        self._record_outage(replica, "stopped")
        name = f"{replica.job.name}/{replica.name}"
        self._stops.append((name, {pod: self._restarts(pod) for pod in replica.pods}))
        self._world.record.counts["replica_stops"] += 1
        # Nobody could have known yet of a replica that has only just been interrupted.
        known_by = self._world.timeline.now - CHECKPOINT_SECONDS
        down = sum(
            other.state != "running" and (other is replica or other.interrupted_at < known_by)
            for other in self.replicas[replica.job.name]
        )
        if down > max(1, replica.job.spare_replicas):
            now = self._world.timeline.now
            self._world.record.violate(now, Violation.TOO_MANY_REPLICAS_DOWN, replica.job.name)
        self._world.timeline.after(CHECKPOINT_SECONDS, lambda: self._vacate(replica))

    def _start(self, body: Body) -> None:
        replica = self._replica(body)
        if replica.state != "stopped":
            raise web.HTTPConflict(text=f"the replica is {replica.state}")
        reserved = f"{body['holder']}/reserved"
        for node in body["nodes"]:
            if not self._is_free(self._trays[node], reserved):
                raise web.HTTPConflict(text=f"{node} is busy, down or held")
        for node in body["nodes"]:
            self.holds.pop(node, None)
        for stop in [stop for stop in self._stops if not stop[1].keys().isdisjoint(body["pods"])]:
            self._stops.remove(stop)
            self._wasted += [stop[0]] * self._is_unchanged(stop[1])
        self._occupy(replica, body["pods"], body["nodes"])
        self._begin_starting(replica)

    def _begin_starting(self, replica: ReplicaRun) -> None:
        replica.state, replica.waits_because = "starting", self.cannot_place
        began = replica.started_at = self._world.timeline.now

        def running() -> None:
            if replica.started_at != began:
                return  # it has been stopped and started since
            replica.waits_because = self.cannot_place
            if self.cannot_place:
                self._world.timeline.after(CHECKPOINT_SECONDS, running)
            elif replica.state == "starting":
                replica.state = "running"

        self._world.timeline.after(replica.job.restart, running)

    def _is_free(self, tray: Tray, reserved: str | None = None) -> bool:
        unheld = self.holds.get(tray.name) in (None, reserved)
        return unheld and tray.booted and tray.name not in self._busy

    def _free_nodes(self, pod: Pod) -> list[str]:
        return [tray.name for tray in pod.trays if self._is_free(tray)]

    def _occupy(self, replica: ReplicaRun, pods: list[str], nodes: list[str]) -> None:
        replica.pods, replica.nodes = list(pods), list(nodes)
        for node in nodes:
            self._busy[node] = replica
            if not self._trays[node].is_healthy:
                self._trays[node].violate(Violation.JOB_ON_UNVERIFIED_FIRMWARE)

    def _vacate(self, replica: ReplicaRun) -> None:
        for node in replica.nodes:
            del self._busy[node]
        replica.state, replica.pods, replica.nodes = "stopped", [], []

    def _run_queue(self) -> None:
        for pod in self._pods.values():
            if not self.queue:
                return
            if len(self._free_nodes(pod)) >= pod.platform.trays_needed:
                job = self.queue.pop(0)
                job.replicas[0].pods = [pod.name]
                self.submit(job)
