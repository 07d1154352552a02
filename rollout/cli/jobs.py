"""Defines the `rollout job` commands."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, Yes
from rollout.cli.questions import ask_first
from rollout.model.text import some

if TYPE_CHECKING:
    from rollout.model.jobs import Job

app = typer.Typer(
    help="List the scheduler's jobs, or let one be moved or ended.", no_args_is_help=True
)

Lasts = Annotated[str, typer.Option("--for", help="How long the permission lasts.")]
Lift = Annotated[bool, typer.Option("--lift", help="Take the permission back.")]


def _movable(job: "Job") -> str:
    return "yes" if job.movable else f"no: a job which {job.fixed_because or 'is not `movable`'}"


def _effect(job: "Job") -> str:
    """Say what a rollout does when it needs the job's nodes."""
    from rollout.model.values import format_duration

    if job.movable:
        return job.on_move or "moves it"
    if job.ready_to_end:
        return "ends it"
    if job.end_after is not None:
        return f"tells its owner, and ends it {format_duration(job.end_after)} later"
    return "tells its owner, and waits for it to end"


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show the jobs on the fleet's pods, the rule for each, and what a rollout would do to it."""
    from rollout.report.text import table

    jobs = common.site_of(context).jobs.list()
    has_terms = any(job.rule or job.on_move or job.end_after is not None for job in jobs)
    heads = ("Job", "Replicas", "Pods", "Movable", *(("Rule", "A rollout") if has_terms else ()))
    rows = (
        (
            job.name,
            f"{len(job.replicas)}, needs {len(job.replicas) - job.spare_replicas}",
            some(job.pods, 3),
            "; ".join(filter(None, (_movable(job), job.override))),
            *((job.rule or "none", _effect(job)) if has_terms else ()),
        )
        for job in jobs
    )
    view = table(heads, rows) if jobs else "No job is running."
    common.report(as_json, {"jobs": common.as_documents(jobs)}, view)


@app.command()
def allow(
    context: typer.Context,
    job: str,
    signal: Annotated[
        str, typer.Option(help="Slurm: the signal to send first, such as USR1 or B:USR1.")
    ] = "none",
    wait: Annotated[str, typer.Option(help="Slurm: how long it then has to checkpoint.")] = "10m",
    lasts: Lasts = "7d",
    lift: Lift = False,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Let rollouts stop and move a job whose owner has not opted in. It needs a --reason."""
    jobs = common.site_of(context).jobs
    if lift:
        common.report(
            as_json,
            jobs.disallow(job, reason=reason),
            f"The permission to move {job} is withdrawn.",
        )
        return
    call = partial(jobs.allow, job, signal=signal, wait=wait, lasts=lasts, reason=reason)
    override = ask_first(call, yes)
    common.report(
        as_json, override, override.warning or _outcome(jobs.list(override.job), override.job)
    )


@app.command()
def ready(
    context: typer.Context,
    job: str,
    signal: Annotated[
        str | None,
        typer.Option(
            help="Slurm: the signal to send first. By default its own, its rule's or TERM."
        ),
    ] = None,
    wait: Annotated[
        str | None,
        typer.Option(help="Slurm: how long it then has to save. By default its rule's, or 10m."),
    ] = None,
    end: Annotated[
        bool, typer.Option("--end", help="It may be ended for good, since it can't be moved.")
    ] = False,
    lasts: Lasts = "7d",
    lift: Lift = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Say, as its owner, that a job may be moved now."""
    jobs = common.site_of(context).jobs
    if lift:
        override = jobs.not_ready(job, reason=reason)
        common.report(as_json, override, f"{override.job} is no longer ready.")
        return
    override = jobs.ready(job, signal=signal, wait=wait, end=end, lasts=lasts, reason=reason)
    common.report(as_json, override, _outcome(jobs.list(override.job), override.job))


def _outcome(jobs: Sequence["Job"], name: str) -> str:
    """Say what a permission has made of a job."""
    if not jobs:
        return f"{name} has already gone."
    (job,) = jobs
    if job.ready_to_end and not job.movable:
        return f"{name} will be ended as soon as a rollout can take its nodes."
    move = f"\nA rollout {job.on_move}." if job.movable and job.on_move else ""
    return f"{name} movable: {_movable(job)}{move}"
