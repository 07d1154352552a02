"""Read the queue, with what else it takes to understand a job, and cache what rarely changes."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from rollout.model.rules import Rule
from rollout.schedulers.base import ReadContext, SchedulerError
from rollout.schedulers.slurm.chains import later_namesakes, was_submitted_by
from rollout.schedulers.slurm.commands import Commands
from rollout.schedulers.slurm.config import Config, read_config
from rollout.schedulers.slurm.consent import NO_SIGNAL, SiteTerms
from rollout.schedulers.slurm.queue import SlurmJob, read_jobs, read_jobs_on
from rollout.schedulers.slurm.submissions import Submission, read_submission

# Real seconds. Slurm's settings change rarely, and the queue is read many times a minute.
_CONFIG_LASTS = 60.0


class JobReader:
    def __init__(
        self, commands: Commands, rules: Sequence[Rule], read_context: ReadContext
    ) -> None:
        self._commands, self._rules, self._read_context = commands, rules, read_context
        self._config, self._config_expires_at = Config(), 0.0
        self._submissions: dict[str, Submission] = {}

    async def config(self) -> Config:
        if time.monotonic() > self._config_expires_at:
            config = await read_config(self._commands)
            # What slurmdbd last said still holds while it is away.
            self._config = replace(config, qos=config.qos or self._config.qos)
            self._config_expires_at = time.monotonic() + _CONFIG_LASTS
        return self._config

    async def submission(self, job: SlurmJob) -> Submission:
        if known := self._submissions.get(job.id):
            return known
        found = await read_submission(self._commands, job.address, job.row["Command"])
        self._submissions[job.id] = found
        return found

    async def _site(self) -> SiteTerms:
        config = await self.config()
        return SiteTerms(await self._read_context(), self._rules, config)

    async def jobs_on(self, nodes: Collection[str]) -> dict[str, SlurmJob]:
        return await read_jobs_on(self._commands, await self._site(), nodes)

    async def jobs(self) -> dict[str, SlurmJob]:
        jobs = await read_jobs(self._commands, await self._site())
        self._submissions = {k: v for k, v in self._submissions.items() if k in jobs}
        for job in list(jobs.values()):
            if job.consent.lacking == NO_SIGNAL and job.row["BatchFlag"] != "0" and job.nodes:
                with suppress(SchedulerError):  # it may have just ended, and then it has no terms
                    jobs[job.id] = replace(job, own_signal=(await self.submission(job)).signal)
            elif job.has_ended and job.mark:
                job.is_succeeded = await self._is_succeeded(job, job.mark.at, jobs)
        return jobs

    async def _is_succeeded(self, job: SlurmJob, since: int, jobs: dict[str, SlurmJob]) -> bool:
        """Return whether another job has taken over from one that exited on our signal.

        That is one which it submitted itself, or a link of its chain that we were too late to hold.
        """
        for other in later_namesakes(job, jobs.values(), since):
            if was_submitted_by(job, other, since):
                return True
            is_started = other.nodes and other.row["BatchFlag"] != "0"
            if is_started and (await self.submission(other)).is_singleton:
                return True
        return False
