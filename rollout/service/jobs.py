"""Lists the scheduler's jobs, and records permission to move or end them."""

from contextlib import suppress

from sqlalchemy.orm import Session

from rollout.control.plans.fleet import Fleet
from rollout.inventory.platforms import stored_platforms
from rollout.model.documents.site import JobOverride, ScheduledJob
from rollout.model.errors import Conflict, FailedError, InputError, Invalid, NotFound, suggest
from rollout.model.jobs import Job, Snapshot
from rollout.model.notices import job_command
from rollout.model.terms import Terms
from rollout.model.text import some
from rollout.model.values import parse_duration
from rollout.service.arguments import parsed
from rollout.service.calling import Calling
from rollout.service.confirmation import ConfirmationRequired
from rollout.service.fabric_limits import check_pods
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
        found = await self._own_job(job)
        job, warning = found.name, None if found.can_restart else _only_ending_frees(found)
        if ask_first:
            question = f"{job} will lose its work since its last checkpoint. Allow that?"
            raise ConfirmationRequired(f"{warning} Go on?" if warning else question)

        def allow(session: Session) -> JobOverride:
            job_overrides.allow(session, job, terms, seconds, context.operator(reason))
            return _override(session, job, warning)

        override = await context.write(allow)
        await context.wake_all()
        return override

    @use_case
    async def disallow(self, job: str, *, reason: str | None = None) -> JobOverride:
        """Take back the permission that `allow` gave."""
        return await self._lift(job, "allow", reason)

    @use_case
    async def ready(
        self,
        job: str,
        *,
        signal: str | None = None,
        wait: str | None = None,
        end: bool = False,
        lasts: str = "7d",
        reason: str | None = None,
    ) -> JobOverride:
        """Say, as a job's owner, that it may be moved now, or with `end` that it may be ended.

        On Slurm a job that is moved gets `signal`, and then has `wait` to save a checkpoint. By
        default those are its own or its rule's, or else TERM and ten minutes.
        """
        context = self._context
        if end and (signal or wait):
            raise Invalid("--signal and --wait are for a job that is moved. Drop them, or --end.")
        if wait is not None:
            parsed("--wait", wait, parse_duration)
        words = {k: v for k, v in {"signal": signal, "wait": wait}.items() if v is not None}
        terms = None if end else parsed("--signal", signal or "", lambda _: Terms.of(words))
        seconds = parsed("--for", lasts, parse_duration)
        found = await self._own_job(job)
        if end and found.cannot_end_because:
            raise Conflict(
                f"rollout will not end {found.name}, a job which {found.cannot_end_because}. "
                "Stop it yourself when you are ready."
            )
        if not (end or found.can_restart):
            raise Conflict(_only_ending_frees(found))

        def ready(session: Session) -> JobOverride:
            job_overrides.ready(session, found, terms, seconds, context.operator(reason))
            return _override(session, found.name)

        override = await context.write(ready)
        await context.wake_all()
        return override

    @use_case
    async def not_ready(self, job: str, *, reason: str | None = None) -> JobOverride:
        """Take back what `ready` said. A move or an end that has begun goes on."""
        return await self._lift(job, "ready", reason)

    async def _own_job(self, name: str) -> ScheduledJob:
        """Find a job, and check that it is within the caller's fabrics."""
        context = self._context
        job = _find(name, await context.read(_our_jobs, await context.snapshot()))
        if not job.pods:  # it is stopped, and could start again anywhere
            context.principal.require_whole_site(f"{job.name}, which has no pods now,")
        await context.read(check_pods, context.principal, job.pods)
        return job

    async def _lift(self, job: str, verb: str, reason: str | None) -> JobOverride:
        context = self._context
        # Its exact name needs no scheduler, so consent can be taken back during an outage.
        if context.principal.fabrics:
            job = (await self._own_job(job)).name
        elif job not in await context.read(job_overrides.overridden):
            with suppress(InputError, FailedError):
                job = (await self._own_job(job)).name
        await context.write(job_overrides.disallow, job, context.operator(reason), verb)
        return JobOverride(job=job, override=None)

    @use_case
    async def list(self, name: str | None = None) -> list[ScheduledJob]:
        """Return the jobs on our pods, or the one with this name, and what a move would do."""
        async with self._context.scheduler() as scheduler:
            found = await self._context.read(_our_jobs, await scheduler.snapshot())
            jobs = [job for job in found if name in (None, job.name)]
            moves = await scheduler.client.describe_moves([job.name for job in jobs if job.movable])
        return [
            job.model_copy(update={"on_move": moves.get(job.name, job.on_move)}) for job in jobs
        ]


def _other_names(job: Job) -> list[str]:
    return [name for replica in job.replicas for name in (replica.name, replica.uid) if name]


def _find(name: str, jobs: list[ScheduledJob]) -> ScheduledJob:
    """Return the job that has this name, or else a replica of this name, or it in a namespace."""
    found = [job for job in jobs if job.name == name] or [
        job
        for job in jobs
        if any(f"/{each}".endswith(f"/{name}") for each in (job.name, *_other_names(job)))
    ]
    names = [job.name for job in found or jobs]
    if not found:
        raise NotFound(f"No job named {name!r} is on our pods. {suggest(name, names)}")
    if len(found) > 1:
        raise Invalid(f"{name!r} could mean {some(names)}. Give the job's whole name.")
    return found[0]


def _only_ending_frees(job: Job) -> str:
    why = f"is a job which {job.fixed_because}" if job.fixed_because else "can't be started again"
    return (
        f"{job.name} {why}, so no permission can get it moved. Its owner can let a rollout end "
        f"it, with `{job_command('ready', job.name, '--end')}`."
    )


def _override(session: Session, job: str, warning: str | None = None) -> JobOverride:
    return JobOverride(
        job=job, override=job_overrides.overridden(session).get(job), warning=warning
    )


def _our_jobs(session: Session, snapshot: Snapshot) -> list[ScheduledJob]:
    overrides = job_overrides.overridden(session, snapshot.jobs)
    return [
        # Validating again would refuse durations that are already seconds.
        ScheduledJob.model_construct(**dict(job), override=overrides.get(job.name))
        for job in Fleet(session, snapshot, stored_platforms(session), None).jobs
        if any(replica.pods or not replica.nodes for replica in job.replicas)
    ]
