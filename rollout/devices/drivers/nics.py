"""Read and write ConnectX and BlueField cards with NVIDIA's firmware tools on the host."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollout.devices.drivers.components import Component
from rollout.devices.errors import DeviceError
from rollout.devices.transport.http import Resource, quote

if TYPE_CHECKING:
    from rollout.devices.transport.ssh import Shell

# A card's further functions end in `.1` and so on, and share its flash.
_CARD = re.compile(r"^(\w+)\S*\s+(/dev/mst/\w+)(?:\s|$)", re.MULTILINE)
_FIELD = re.compile(r"^([\w ()]+):[ \t]*(\S*)", re.MULTILINE)


@dataclass(frozen=True)
class Card:
    path: str
    psid: str | None
    in_flash: str | None
    running: str | None

    @property
    def component(self) -> Component:
        pending = "PendingActivation" if self.in_flash != self.running else None
        return Component(self.running, inactive_state=pending, inactive_version=self.in_flash)


async def _tool(shell: "Shell", *argv: str, seconds: float = 120) -> str:
    output = await shell.run(argv, seconds, as_root=True)
    if output.code:
        last = output.text.strip().rpartition("\n")[2]
        raise DeviceError(f"{argv[0]} exited with {output.code}: {quote(last)}")
    return output.text


async def cards(shell: "Shell") -> dict[str, Card]:
    """Read the host's cards, keyed by component id, such as `nic:ConnectX8_0`."""
    await _tool(shell, "mst", "start")
    found, models = {}, Counter[str]()
    for model, path in sorted(_CARD.findall(await _tool(shell, "mst", "status", "-v"))):
        fields = dict(_FIELD.findall(await _tool(shell, "flint", "-d", path, "q")))
        in_flash = fields.get("FW Version") or None
        running = fields.get("FW Version(Running)") or in_flash
        found[f"nic:{model}_{models[model]}"] = Card(path, fields.get("PSID"), in_flash, running)
        models[model] += 1
    return found


async def image_psid(shell: "Shell", path: str) -> str | None:
    """Return the PSID of an image on the host, which says what board it is for."""
    fields: dict[str, str] = dict(_FIELD.findall(await _tool(shell, "flint", "-i", path, "q")))
    return fields.get("PSID")


async def burn(shell: "Shell", card: Card, path: str, seconds: float) -> None:
    await _tool(shell, "flint", "-d", card.path, "--yes", "-i", path, "b", seconds=seconds)


async def tasks(shell: "Shell") -> list[Resource]:
    """Report a running flint as if it were a Redfish task."""
    none_found = (await shell.run(["pgrep", "-x", "flint"])).code == 1
    return [] if none_found else [{"@odata.id": "flint", "TaskState": "Running"}]
