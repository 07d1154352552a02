"""Find a device's health faults.

A fault is always worded the same way, so that those found before and after an upgrade can be
compared. A check that can't run raises NoAnswerError. It is not reported as a fault, because a
fault that was there before the upgrade is excused.
"""

import uuid
from contextlib import suppress

from rollout.devices.drivers import nvos
from rollout.devices.drivers.discovery import is_gpu, nvlinks_of
from rollout.devices.drivers.redfish import id_of
from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.devices.transport.access import DeviceConnections
from rollout.devices.transport.http import Resource, quote, text_at
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.model.platform import Kind, Platform

# One answer is enough. Asking a few allows for a silent peer without waiting on the whole pod.
_PEERS_ASKED = 3
_FABRIC_QUERY = (
    "nvidia-smi",
    "--query-gpu=index,fabric.state,fabric.status,fabric.clusterUuid",
    "--format=csv,noheader",
)


async def faults(upgrade: DeviceUpgrade, system: Resource) -> list[str]:
    """List the faults that the BMC and the operating system report."""
    found = _unhealthy("its system", system)
    if processors := upgrade.controller.processors:
        found += await _gpu_faults(upgrade, processors)
    return found + await os_faults(upgrade)


async def os_faults(upgrade: DeviceUpgrade) -> list[str]:
    """List the NVLink fabric faults that the operating system reports, and record its cluster."""
    connections = upgrade.link.connections
    if not (connections.has_os and upgrade.platform.switch_trays):
        return []
    upgrade.progress.cluster_uuid = None
    try:
        if upgrade.device.kind is Kind.SWITCH:
            return await nvos.fabric_manager_faults(connections.nvos)
        found, upgrade.progress.cluster_uuid = await _fabric(connections, upgrade.platform)
    except NoAnswerError as error:
        raise NoAnswerError(f"its fabric can't be checked: {error}") from None
    return found


async def cluster_of_peers(upgrade: DeviceUpgrade) -> str:
    """Return the NVLink cluster UUID that the pod's other trays report."""
    for peer in upgrade.context.peers[:_PEERS_ASKED]:
        with suppress(NoAnswerError):
            connections = DeviceConnections(upgrade.context.access, peer, upgrade.platform.name)
            if cluster := (await _fabric(connections, upgrade.platform))[1]:
                return cluster
    raise DeviceError(
        "its NVLink cluster can't be checked, since no other tray in its pod reports a cluster UUID"
    )


def _unhealthy(what: str, resource: Resource) -> list[str]:
    health = text_at(resource, "Status", "Health")
    return [] if health in ("OK", None) else [f"the health of {what} is {quote(health or '')}"]


def _missing_gpus(found: int, wanted: int, where: str = "") -> list[str]:
    return [
        f"GPU {number} of {wanted} is missing{where}" for number in range(found + 1, wanted + 1)
    ]


async def _gpu_faults(upgrade: DeviceUpgrade, processors: str) -> list[str]:
    controller = upgrade.controller
    try:
        gpus = [
            gpu
            for gpu in await upgrade.reader.members(processors)
            if is_gpu(gpu) and text_at(gpu, "Status", "State") != "Absent"
        ]
        found = _missing_gpus(len(gpus), upgrade.platform.gpus_per_tray)
        for gpu in gpus:
            name = quote(id_of(gpu))
            found += _unhealthy(name, gpu)
            if wanted := controller.tray.nvlinks_per_gpu:
                links = await nvlinks_of(upgrade.reader, gpu)
                # A device that never lists its links is reported as unchecked, not as faulty.
                if links or controller.found.lists_nvlinks:
                    found += _link_faults(name, links, wanted)
    except RefusedError as error:
        raise NoAnswerError(f"its GPUs can't be checked: {error}") from None
    return found


def _link_faults(gpu: str, links: list[Resource], wanted: int) -> list[str]:
    down = [link for link in links if text_at(link, "LinkStatus") != "LinkUp"]
    found = [f"{gpu} {quote(id_of(link))} is down" for link in down]
    return found + (
        [f"{gpu} lists {len(links)} of {wanted} NVLinks"] if len(links) < wanted else []
    )


async def _fabric(
    connections: DeviceConnections, platform: Platform
) -> tuple[list[str], str | None]:
    """Return a tray's fabric faults and its cluster UUID, which the whole pod must share."""
    async with connections.shell() as shell:
        output = await shell.run(_FABRIC_QUERY)
    if output.code:
        raise NoAnswerError(f"nvidia-smi exited with {output.code}")
    rows = [[cell.strip() for cell in line.split(",")] for line in output.text.splitlines()]
    rows = [row for row in rows if len(row) == 4]
    found = _missing_gpus(len(rows), platform.gpus_per_tray, " from nvidia-smi")
    clusters = set()
    for index, state, status, cluster in rows:
        if (state, status) != ("Completed", "Success"):
            found.append(quote(f"the fabric of GPU {index} is {state}/{status}"))
        elif not _is_cluster(cluster):
            found.append(quote(f"GPU {index} is in no cluster"))
        else:
            clusters.add(cluster.lower())
    if len(clusters) > 1:
        return [*found, "its GPUs are in different clusters"], None
    return found, next(iter(clusters), None)


def _is_cluster(text: str) -> bool:
    try:
        return uuid.UUID(text).int != 0
    except ValueError:
        return False
