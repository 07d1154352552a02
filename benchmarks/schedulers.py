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
from rollout.schedulers.base import Scheduler
from rollout.schedulers.kubernetes.api import Api
from rollout.schedulers.kubernetes.scheduler import KubernetesScheduler
from rollout.schedulers.slurm.commands import Commands
from rollout.schedulers.slurm.scheduler import SlurmScheduler

_NODES = [f"pod-{pod:04}-c{tray:02}" for pod in range(1572) for tray in range(18)]


async def _read_context() -> SchedulerContext:
    return SchedulerContext()


def measure(targets: Targets, scheduler: Scheduler, call: tuple[type, str], most: int) -> None:
    with mock.patch.object(*call, autospec=True, side_effect=getattr(*call)) as calls:
        began = time.monotonic()
        snapshot = asyncio.run(scheduler.state())
    what = f"{type(scheduler).__name__}, {len(snapshot.nodes or ()):,} nodes"
    targets.holds(f"{what} in {time.monotonic() - began:.1f} s", snapshot.nodes == set(_NODES))
    targets.at_most("calls", calls.call_count, most)


def main() -> None:
    targets = Targets()
    with Slurm(_NODES, agents=False) as slurm:
        settings = SchedulerSettings(kind="slurm", command_prefix=slurm.prefix)
        measure(targets, SlurmScheduler(settings, Clock(), _read_context), (Commands, "run"), 4)
    with Kubernetes([]) as cluster, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: cluster.add_node(name, 4), _NODES))
        scheduler = KubernetesScheduler(Api(cluster.kubeconfig, None), [], Clock(), _read_context)
        measure(targets, scheduler, (Api, "call"), len(_NODES) // 500 + 6)
    targets.exit()


if __name__ == "__main__":
    main()
