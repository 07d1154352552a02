"""Brings the fleet to its targets."""

from collections.abc import Sequence

from rollout.control.operations.converging import start_steps
from rollout.model.documents.directives import Convergence
from rollout.service.calling import Calling
from rollout.service.confirmation import confirm
from rollout.service.resource import Resource, use_case


class Fleet(Resource[Calling]):
    name = "fleet"

    @use_case
    async def preview(self, *, select: Sequence[str] = ()) -> Convergence:
        """Return what `converge` would do, by the last scan. It changes nothing."""
        from rollout.runtime.converge import plan_convergence  # which loads the device drivers

        context = self._context
        snapshot = await context.snapshot()
        async with context.runtime() as runtime:
            return (await plan_convergence(runtime, select, snapshot)).summary()

    @use_case
    async def converge(
        self,
        *,
        select: Sequence[str] = (),
        ask_first: bool = False,
        if_revision: int | None = None,
        reason: str | None = None,
    ) -> Convergence:
        """Scan, and start the rollouts and repairs that bring pods to their targets."""
        from rollout.runtime.converge import plan_convergence, scan_for_convergence

        context, operator = self._context, self._context.operator(reason)
        await context.temporal()
        async with context.runtime() as runtime:
            scanned = await scan_for_convergence(runtime, select, operator)
            work = await plan_convergence(
                runtime, select, await context.snapshot(), scanned=scanned
            )
        found = work.summary()
        if steps := [
            (s.bundle, s.pods, s.devices + s.switches) for s in (*found.rollouts, *found.repairs)
        ]:
            confirm("Start these?", found, steps, ask_first, if_revision)
            found = await context.write(start_steps, work, context.home.clock, operator)
        for rollout_id in found.started:
            await context.wake(rollout_id)
        return found
