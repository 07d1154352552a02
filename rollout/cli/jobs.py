"""`rollout job`."""

from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, Yes
from rollout.model.errors import InputError, suggest
from rollout.model.text import some

if TYPE_CHECKING:
    from rollout.cli.dispatch import Dispatch
    from rollout.model.jobs import Job

app = typer.Typer(help="The scheduler's jobs, and which may be moved.", no_args_is_help=True)


def _jobs(desk: "Dispatch") -> "list[Job]":
    from rollout.control.plans.fleet import Fleet
    from rollout.inventory.platforms import stored_platforms

    snapshot = desk.snapshot()
    with desk.database.read() as session:
        jobs = Fleet(session, snapshot, stored_platforms(session), None).jobs
    return [job for job in jobs if any(r.pods or not r.nodes for r in job.replicas)]


def _movable(job: "Job") -> str:
    return "yes" if job.movable else f"no: a job which {job.fixed_because or 'is not `movable`'}"


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show the jobs on our pods, and why any would be waited for."""
    from rollout.report.text import table
    from rollout.telemetry.job_overrides import overridden

    desk = common.dispatch(context, None)
    jobs = _jobs(desk)
    with desk.database.read() as session:
        overrides = overridden(session)
    rows = (
        (
            job.name,
            f"{len(job.replicas)}, needs {len(job.replicas) - job.spare_replicas}",
            some(sorted({pod for replica in job.replicas for pod in replica.pods}), 3),
            "; ".join(filter(None, (_movable(job), overrides.get(job.name)))),
        )
        for job in jobs
    )
    found = [job.model_dump(mode="json") | {"override": overrides.get(job.name)} for job in jobs]
    view = table(("Job", "Replicas", "Pods", "Movable"), rows) if jobs else "No job is running."
    common.report(as_json, {"jobs": found}, view)


@app.command()
def allow(
    context: typer.Context,
    job: str,
    signal: Annotated[
        str, typer.Option(help="Slurm: sent first, such as USR1 or B:USR1.")
    ] = "none",
    wait: Annotated[str, typer.Option(help="Slurm: for its checkpoint, after that.")] = "10m",
    lasts: Annotated[str, typer.Option("--for", help="Then it lapses.")] = "7d",
    lift: Annotated[bool, typer.Option("--lift", help="Take it back.")] = False,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Let rollouts stop and move a job whose owner has not opted in. It needs a --reason."""
    from rollout.model.terms import Terms
    from rollout.model.values import parse_duration
    from rollout.telemetry import job_overrides

    desk = common.dispatch(context, reason)
    if lift:
        with desk.database.write() as session:
            job_overrides.disallow(session, job, desk.operator)
        return common.report(as_json, {"job": job, "override": None}, f"{job} is left alone again.")
    common.parsed("--wait", wait, parse_duration)
    terms = common.parsed("--signal", signal, lambda _: Terms.of({"signal": signal, "wait": wait}))
    seconds = common.parsed("--for", lasts, parse_duration) or 0
    if not (reason or "").strip():
        raise InputError("This overrides the job's owner. Give a --reason, for the record.")
    if job not in (names := [each.name for each in _jobs(desk)]):
        raise InputError(f"No job named {job!r} is on our pods. {suggest(job, names)}")
    if not yes:
        common.ask(f"{job} will lose its work since its last checkpoint. Allow that?")
    with desk.database.write() as session:
        job_overrides.allow(session, job, terms or Terms(), seconds, desk.operator)
        override = job_overrides.overridden(session).get(job)
    desk.wake_all()
    now = next((_movable(each) for each in _jobs(desk) if each.name == job), "yes")
    return common.report(as_json, {"job": job, "override": override}, f"{job} movable: {now}")
