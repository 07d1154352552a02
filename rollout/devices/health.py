"""What is wrong with a device. Each fault has the same words every time, so two looks compare."""

import uuid
from fnmatch import fnmatchcase

from rollout.devices import nvos
from rollout.devices.api import Resource, quote, text_at
from rollout.devices.errors import NoAnswerError, RefusedError
from rollout.devices.unit import Unit
from rollout.model.platform import Kind

_FABRIC_QUERY = (
    "nvidia-smi",
    "--query-gpu=index,fabric.state,fabric.status,fabric.clusterUuid",
    "--format=csv,noheader",
)


async def faults(unit: Unit, system: Resource) -> list[str]:
    found = _unhealthy("its system", system)
    if unit.tray.processors:
        found += await _gpu_faults(unit, unit.tray.processors)
    if unit.link.doors.has_os and unit.platform.switch_trays:
        is_switch = unit.device.kind is Kind.SWITCH
        found += await (
            nvos.fabric_manager_faults(unit.link.doors.nvos) if is_switch else _fabric(unit)
        )
    return found


def _unhealthy(what: str, resource: Resource) -> list[str]:
    health = text_at(resource, "Status", "Health")
    return [] if health in ("OK", None) else [f"the health of {what} is {quote(health or '')}"]


def _shortage(found: int, wanted: int, where: str = "") -> list[str]:
    return [
        f"GPU {number} of {wanted} is missing{where}" for number in range(found + 1, wanted + 1)
    ]


async def _gpu_faults(unit: Unit, processors: str) -> list[str]:
    reader = unit.link.reader
    try:
        gpus = [
            gpu
            for gpu in await reader.members(processors, "*GPU*")
            if text_at(gpu, "Status", "State") != "Absent"
        ]
        found = _shortage(len(gpus), unit.platform.gpus_per_tray)
        for gpu in gpus:
            name = quote(text_at(gpu, "Id") or "a GPU")
            found += _unhealthy(name, gpu)
            if wanted := unit.tray.nvlinks_per_gpu:
                ports = await reader.members(f"{gpu['@odata.id']}/Ports")
                found += _link_faults(name, ports, wanted)
    except RefusedError as error:
        return [f"its GPUs can't be read: {error}"]
    return found


def _link_faults(gpu: str, ports: list[Resource], wanted: int) -> list[str]:
    links = {text_at(port, "Id") or "": text_at(port, "LinkStatus") for port in ports}
    links = {name: status for name, status in links.items() if fnmatchcase(name, "NVLink*")}
    found = [f"{gpu} {quote(name)} is down" for name, s in links.items() if s != "LinkUp"]
    return found + (
        [f"{gpu} lists {len(links)} of {wanted} NVLinks"] if len(links) < wanted else []
    )


async def _fabric(unit: Unit) -> list[str]:
    """It also notes the tray's cluster, which must be the same across the pod."""
    unit.progress.cluster_uuid = None
    try:
        async with unit.link.doors.shell() as shell:
            output = await shell.run(_FABRIC_QUERY)
    except NoAnswerError:
        return ["its operating system does not answer"]
    if output.code:
        return ["nvidia-smi fails"]
    rows = [[cell.strip() for cell in line.split(",")] for line in output.text.splitlines()]
    rows = [row for row in rows if len(row) == 4]
    found = _shortage(len(rows), unit.platform.gpus_per_tray, " from nvidia-smi")
    clusters = set()
    for index, state, status, cluster in rows:
        if (state, status) != ("Completed", "Success"):
            found.append(quote(f"the fabric of GPU {index} is {state}/{status}"))
        elif not _is_cluster(cluster):
            found.append(quote(f"GPU {index} is in no cluster"))
        else:
            clusters.add(cluster.lower())
    if len(clusters) == 1:
        unit.progress.cluster_uuid = clusters.pop()
    return found + (["its GPUs are in different clusters"] if len(clusters) > 1 else [])


def _is_cluster(text: str) -> bool:
    try:
        return uuid.UUID(text).int != 0
    except ValueError:
        return False
