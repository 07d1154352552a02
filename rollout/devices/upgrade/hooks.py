"""A site's hooks and health commands, for one tray or for a whole pod."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollout.devices.errors import DeviceError, HaltedError
from rollout.devices.transport.commands import run_command
from rollout.devices.upgrade.device_upgrade import PhaseContext
from rollout.files.site import Command, HealthCommand
from rollout.model.device import Device
from rollout.model.observations import CommandResult
from rollout.model.progress import Checked
from rollout.model.text import some


@dataclass
class Subject:
    """Each command is run to its end once. One that a worker's death cuts short runs again."""

    context: PhaseContext
    progress: Checked
    device: Device | None
    values: Callable[[], Mapping[str, str]]

    async def hook(self, name: str) -> None:
        command: Command | None = getattr(self.context.access.site.hooks, name)
        if command is None or name in self.progress.ran:
            return
        failure = await self._run(name, command, changes_it=True)
        if failure:
            raise DeviceError(f"the hook {name} {failure}")
        self.progress.ran.append(name)

    async def health_before(self) -> None:
        for name, command in self._health_commands().items():
            step = f"{name} (before)"
            if command.also_before and not self.progress.suspect and step not in self.progress.ran:
                if await self._run(step, command):
                    self.progress.faults_before.append(_fails(name))
                self.progress.ran.append(step)

    async def health_after(self) -> None:
        for name, command in self._health_commands().items():
            if name not in self.progress.ran:
                if await self._run(name, command) and (
                    caused := sort_faults(self.progress, [_fails(name)])
                ):
                    raise DeviceError(caused)
                self.progress.ran.append(name)

    def _health_commands(self) -> dict[str, HealthCommand]:
        per = "tray" if self.device else "pod"
        return {n: c for n, c in self.context.access.site.health.items() if c.per == per}

    async def _run(self, name: str, command: Command, changes_it: bool = False) -> str | None:
        context, access = self.context, self.context.access
        with context.uninterrupted():
            await context.guard.confirm(self.device)
            was_hooked = self.progress.hooked
            self.progress.hooked |= changes_it
            try:
                await context.guard.journal(self.device, f"run {name}")
            except HaltedError:
                self.progress.hooked = was_hooked
                raise
            values = {**context.values, **self.values(), "step": name}
            seconds = context.clock.real(command.deadline)
            ran = await run_command(
                command.command, values, seconds, access.home.path, access.keyring.variables
            )
            device = self.device.name if self.device else None
            context.guard.ran(
                CommandResult(
                    name, device, ran.failure, access.keyring.scrub(ran.output).replace("\0", "")
                )
            )
            if not ran.has_verdict and not changes_it:
                raise DeviceError(f"the health command {name} {ran.failure}")
            return ran.failure


def _fails(name: str) -> str:
    return f"the health command {name} fails"


def sort_faults(progress: Checked, found: list[str]) -> str:
    """Note the faults that it had before, and describe those that it has gained."""
    earlier = [fault for fault in found if fault in progress.faults_before]
    progress.earlier_faults = list(dict.fromkeys(progress.earlier_faults + earlier))
    new = [fault for fault in found if fault not in earlier]
    if not new:
        return ""
    return f"{'it is not healthy' if progress.suspect else 'since the upgrade'}: {some(new, 3)}"
