"""`python -m clusters` fetches the servers that conda-forge has, and newer releases of Slurm."""

import asyncio
import os

import rattler

from clusters import CACHE, slurm_releases

_PACKAGES = {
    "kubernetes": ["kubernetes-server=1.34", "etcd"],
    "postgres": ["postgresql"],
    "compose": ["docker-compose"],
}


async def fetch() -> None:
    system = rattler.VirtualPackage.detect()
    for name, wanted in _PACKAGES.items():
        if not (CACHE / name / "fetched").exists():
            records = await rattler.solve(["conda-forge"], wanted, virtual_packages=system)
            await rattler.install(records, CACHE / name, show_progress=False)
            (CACHE / name / "fetched").touch()


for release in slurm_releases.SUITES:
    if not slurm_releases.is_fetched(release):
        slurm_releases.fetch(release)
asyncio.run(fetch())
# rattler's threads can outlive their last call, and crash an interpreter that is shutting down.
os._exit(0)
