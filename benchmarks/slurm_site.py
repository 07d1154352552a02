"""A real Slurm on emulated pods of one tray each, for the benchmarks that run real jobs."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from benchmarks.harness import Bench, Targets
from clusters.coupling import Coupling
from clusters.slurm import Slurm
from rollout.emulator.files import write_files
from rollout.emulator.layout import lay_out
from rollout.emulator.site import EmulatedSite
from rollout.files.home import Home

_PROFILE = "extends: clemente\ncompute_trays: 1\nswitch_trays: 1\ngpus_needed: 4\n"
_POLICY = {"waves": [1, "100%"], "stage_while_running": True, "canary": {"soak": "0s"}}


@dataclass
class SlurmSite:
    bench: Bench
    slurm: Slurm
    emulated: EmulatedSite

    def roll_out(self, scheduler: dict[str, Any], states: list[str]) -> Targets:
        """Run a whole rollout, and check that its pods end in these states with no harm done."""
        bench, site_file = self.bench, Home(self.bench.path).site_file
        settings = {"scheduler": scheduler | {"command_prefix": self.slurm.prefix}}
        site_file.write_text(yaml.safe_dump(yaml.safe_load(site_file.read_text()) | settings))
        bench.files.policy.write_text(yaml.safe_dump(_POLICY))
        bench.serve("serve", "--port=0", "--ui-port=0")
        bench.run("inventory", "import", bench.files.inventory)
        bench.run("bundle", "add", bench.files.bundle)
        for job in bench.run("job", "list").result["jobs"]:
            print(f"       job {job['name']}: a rollout {job['on_move']}")
        plan = bench.run("plan", bench.files.bundle_name, "--policy", bench.files.policy).result
        run = bench.run("start", plan["id"], "--yes", "--wait", codes=(0, 3, 4))
        targets, ended = Targets(), [pod["state"] for pod in run.result["pods"].values()]
        targets.holds(f"pods after {run.seconds:.0f} s: {ended}", ended == states)
        targets.holds("a clean audit", bench.run("audit", plan["id"], codes=(0, 1)).result["clean"])
        violations = self.emulated.world.record.violations
        targets.holds("no violation in the emulator's record", not violations)
        return targets


async def on_slurm(
    pods: int, speed: float, play: Callable[[SlurmSite], Targets], **options: Any
) -> Targets:
    """Start the site, and call `play` in a thread. `options` are those of `Slurm`."""
    with Bench() as bench:
        (bench.path / "platforms").mkdir()
        (bench.path / "platforms" / "small.yaml").write_text(_PROFILE)
        home = Home(bench.path)
        site = EmulatedSite(lay_out(pods, [home.platforms["small"]]), speed, 0, False, False)
        nodes = [pod.trays[0].name for pod in site.pods.values()]
        slurm = bench.enter_context(Slurm(nodes, **options))
        async with site.serving():
            write_files(site, home, 2048)
            coupling = asyncio.create_task(Coupling(site, slurm).run())
            try:
                return await asyncio.to_thread(play, SlurmSite(bench, slurm, site))
            finally:
                coupling.cancel()
