"""Reading the state of 28,296 nodes from a real Slurm and a real Kubernetes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from benchmarks.harness import Targets
from clusters.kubernetes import Kubernetes
from clusters.slurm import Slurm
from rollout.clock import Clock
from rollout.files.site import SchedulerSettings
from rollout.model.jobs import SchedulerContext
from rollout.model.text import count
from rollout.schedulers.base import Scheduler
from rollout.schedulers.kubernetes.api import Api
from rollout.schedulers.kubernetes.scheduler import KubernetesScheduler
from rollout.schedulers.slurm.commands import Commands
from rollout.schedulers.slurm.scheduler import SlurmScheduler

_NODES = [f"pod-{pod:04}-c{tray:02}" for pod in range(1572) for tray in range(18)]


async def _read_context() -> SchedulerContext:
    return SchedulerContext()


async def measure(
    targets: Targets, scheduler: Scheduler, call: tuple[type, str], most: int
) -> None:
    await scheduler.state()  # a worker's first reading also fetches the scheduler's settings
    with mock.patch.object(*call, autospec=True, side_effect=getattr(*call)) as calls:
        began = time.monotonic()
        snapshot = await scheduler.state()
    what = f"{type(scheduler).__name__}, {len(snapshot.nodes or ()):,} nodes"
    targets.holds(f"{what} in {time.monotonic() - began:.1f} s", snapshot.nodes == set(_NODES))
    targets.at_most("calls", calls.call_count, most)
    for pods in (1, 128):
        nodes, began = _NODES[14_400:][: pods * 18], time.monotonic()
        snapshot = await scheduler.state_of([], nodes)
        what, seconds = f"seconds to read {count(pods, 'pod')}", round(time.monotonic() - began, 2)
        targets.holds(f"{what}: {seconds}", set(nodes) <= (snapshot.nodes or set()))
        if isinstance(scheduler, SlurmScheduler):
            targets.at_most(what, seconds, 0.5)


def main() -> None:
    targets = Targets()
    with Slurm(_NODES, agents=False) as slurm:
        settings = SchedulerSettings(kind="slurm", command_prefix=slurm.prefix)
        adapter = SlurmScheduler(settings, Clock(), _read_context)
        asyncio.run(measure(targets, adapter, (Commands, "run"), 4))
    with Kubernetes([]) as cluster, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: cluster.add_node(name, 4), _NODES))
        scheduler = KubernetesScheduler(Api(cluster.kubeconfig, None), [], Clock(), _read_context)
        asyncio.run(measure(targets, scheduler, (Api, "call"), len(_NODES) // 500 + 30))
    targets.exit()


if __name__ == "__main__":
    main()
