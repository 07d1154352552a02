"""Lists the scheduler's jobs, and records operators' permission to move them."""

from sqlalchemy.orm import Session

from rollout.control.plans.fleet import Fleet
from rollout.inventory.platforms import stored_platforms
from rollout.model.documents.site import JobOverride, ScheduledJob
from rollout.model.errors import Invalid, NotFound, suggest
from rollout.model.jobs import Snapshot
from rollout.model.terms import Terms
from rollout.model.values import parse_duration
from rollout.service.arguments import parsed
from rollout.service.calling import Calling
from rollout.service.confirmation import ConfirmationRequired
from rollout.service.resource import Resource, use_case
from rollout.telemetry import job_overrides


class Jobs(Resource[Calling]):
    name = "jobs"

    @use_case
    async def allow(
        self,
        job: str,
        *,
        reason: str | None,
        signal: str = "none",
        wait: str = "10m",
        lasts: str = "7d",
        ask_first: bool = False,
    ) -> JobOverride:
        """Let rollouts stop and move a job whose owner has not opted in.

        On Slurm the job is sent `signal`, and is given `wait` to save a checkpoint.
        """
        context = self._context
        parsed("--wait", wait, parse_duration)
        terms = parsed("--signal", signal, lambda _: Terms.of({"signal": signal, "wait": wait}))
        seconds = parsed("--for", lasts, parse_duration)
        if not (reason or "").strip():
            raise Invalid("This overrides the job's owner. Give a --reason, for the record.")
        names = [each.name for each in await context.read(_our_jobs, await context.snapshot())]
        if job not in names:
            raise NotFound(f"No job named {job!r} is on our pods. {suggest(job, names)}")
        if ask_first:
            question = f"{job} will lose its work since its last checkpoint. Allow that?"
            raise ConfirmationRequired(question)

        def allow(session: Session) -> JobOverride:
            job_overrides.allow(session, job, terms, seconds, context.operator(reason))
            return JobOverride(job=job, override=job_overrides.overridden(session).get(job))

        override = await context.write(allow)
        await context.wake_all()
        return override

    @use_case
    async def disallow(self, job: str, *, reason: str | None = None) -> JobOverride:
        """Take back the permission that `allow` gave."""
        await self._context.write(job_overrides.disallow, job, self._context.operator(reason))
        return JobOverride(job=job, override=None)

    @use_case
    async def list(self) -> list[ScheduledJob]:
        """Return the jobs on our pods, and whether each may be moved."""
        return await self._context.read(_our_jobs, await self._context.snapshot())


def _our_jobs(session: Session, snapshot: Snapshot) -> list[ScheduledJob]:
    overrides = job_overrides.overridden(session)
    return [
        # Validating again would refuse durations that are already seconds.
        ScheduledJob.model_construct(**dict(job), override=overrides.get(job.name))
        for job in Fleet(session, snapshot, stored_platforms(session), None).jobs
        if any(replica.pods or not replica.nodes for replica in job.replicas)
    ]
