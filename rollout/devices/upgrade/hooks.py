"""Run a site's hooks and health commands, for one tray or for a whole pod."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollout.devices.errors import DeviceError, ExcludedError, HaltedError, SiteError
from rollout.devices.transport.commands import run_command
from rollout.devices.upgrade.device_upgrade import PhaseContext
from rollout.files.site import Command, HealthCommand
from rollout.model.device import Device
from rollout.model.observations import CommandResult
from rollout.model.progress import Checked
from rollout.model.text import some


@dataclass
class SiteCommands:
    """This runs the site's commands for one tray, or for the pod if `device` is None.

    A command that has finished is not repeated. One that a worker's death cut short runs again.
    """

    context: PhaseContext
    progress: Checked
    device: Device | None
    values: Callable[[], Mapping[str, str]]

    async def hook(self, name: str) -> None:
        """Run the hook if the site has it and it has not run yet. Raise if it fails."""
        command: Command | None = getattr(self.context.access.site.hooks, name)
        if command is None or name in self.progress.ran:
            return
        failure = await self._run(name, command, changes_it=True)
        if failure:
            # Only a hook that runs after a boot on the new firmware can speak against it.
            error = DeviceError if name in ("after_boot", "burn_in") else SiteError
            raise error(f"the hook {name} {failure}")
        self.progress.ran.append(name)

    async def health_before(self) -> None:
        """Run the health commands before the upgrade, to record which already fail."""
        for name, command in self._health_commands().items():
            step = f"{name} (before)"
            if command.also_before and not self.progress.suspect and step not in self.progress.ran:
                if await self._run(step, command):
                    self.progress.faults_before.append(_fails(name))
                self.progress.ran.append(step)

    async def health_after(self) -> None:
        """Run the health commands after the upgrade, and raise if one has started to fail."""
        for name, command in self._health_commands().items():
            if name not in self.progress.ran:
                if await self._run(name, command) and (
                    caused := describe_new_faults(self.progress, [_fails(name)])
                ):
                    raise DeviceError(caused)
                self.progress.ran.append(name)

    def _health_commands(self) -> dict[str, HealthCommand]:
        per = "tray" if self.device else "pod"
        return {n: c for n, c in self.context.access.site.health.items() if c.per == per}

    async def _run(self, name: str, command: Command, changes_it: bool = False) -> str | None:
        """Confirm the hold, journal the command and run it. Return how it failed, if it did."""
        context, access = self.context, self.context.access
        with context.uninterrupted():
            await context.guard.confirm(self.device)
            was_hooked = self.progress.hooked
            self.progress.hooked |= changes_it
            try:
                await context.guard.journal(self.device, f"run {name}")
            except (HaltedError, ExcludedError):
                self.progress.hooked = was_hooked
                raise
            values = {**context.values, **self.values(), "step": name}
            seconds = context.clock.real_timeout(command.deadline)
            ran = await run_command(
                command.command, values, seconds, access.home.path, access.keyring.variables
            )
            device = self.device.name if self.device else None
            context.guard.record_command(
                CommandResult(
                    name, device, ran.failure, access.keyring.scrub(ran.output).replace("\0", "")
                )
            )
            if not ran.has_verdict and not changes_it:
                # Bad firmware can make a command hang or lose its host, but not go missing.
                error = SiteError if ran.could_not_run else DeviceError
                raise error(f"the health command {name} {ran.failure}")
            return ran.failure


def _fails(name: str) -> str:
    return f"the health command {name} fails"


def describe_new_faults(progress: Checked, found: list[str]) -> str:
    """Describe the faults that are new, and record those that were there before the upgrade."""
    earlier = [fault for fault in found if fault in progress.faults_before]
    progress.earlier_faults = list(dict.fromkeys(progress.earlier_faults + earlier))
    new = [fault for fault in found if fault not in earlier]
    if not new:
        return ""
    return f"{'it is not healthy' if progress.suspect else 'since the upgrade'}: {some(new, 3)}"
