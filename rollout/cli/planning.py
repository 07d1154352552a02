"""`rollout plan` and `capacity`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import BundleName, Json, Reason, Select
from rollout.model.errors import InputError

if TYPE_CHECKING:
    from rollout.db.database import Database
    from rollout.model.jobs import Snapshot

app = typer.Typer()


@app.command()
def plan(
    context: typer.Context,
    bundle: BundleName,
    policy: Annotated[Path | None, typer.Option(help="Waves, budget and limits.")] = None,
    select: Select = None,
    jobs: Annotated[
        Path | None, typer.Option(help="Plan for these jobs, not the scheduler's.")
    ] = None,
    timeline: Annotated[Path | None, typer.Option(help="Write one draw, as JSON Lines.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Set other strategies beside it.")
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Store and show a plan, with its forecast. It touches no device."""
    from rollout.control.plans import plans
    from rollout.files.yaml_file import load
    from rollout.inventory.bundles import find_bundle
    from rollout.inventory.devices import select_pods
    from rollout.inventory.platforms import store_platforms
    from rollout.model.policy import Policy
    from rollout.planning.plan import make_plan
    from rollout.processes import collect_garbage_rarely
    from rollout.report.plan import plan_view

    collect_garbage_rarely()
    rules = load(policy, Policy) if policy else Policy()
    home = common.home_of(context)
    database = common.open_database(home)
    with database.read() as session:
        find_bundle(session, bundle)
        pods = select_pods(session, select or ())
    snapshot = (
        _what_if(database, jobs)
        if jobs
        else common.dispatch(context, reason).snapshot(", or plan with --jobs")
    )
    with database.read() as session:
        request = plans.gather(session, bundle, rules, pods, snapshot, home)
    made, events = make_plan(plans.new_plan_id(), request, compare)
    if timeline:
        try:
            timeline.write_text("".join(json.dumps(event) + "\n" for event in events))
        except OSError as error:
            raise InputError(f"--timeline {timeline}: {error.strerror}. Check the path.") from None
    with database.write() as session:
        store_platforms(session, home.platforms)
        plans.store_plan(session, made, request.policy, common.operator(reason))
    common.report(as_json, made.model_dump(mode="json"), plan_view(made))
    if not as_json:
        common.show(f"\nTo run it: rollout start {made.id}")


@app.command()
def capacity(
    context: typer.Context,
    active_gpus: Annotated[int, typer.Option(min=1, max=10**9, help="That train at once.")],
    platform: Annotated[str, typer.Option(help="A profile's name.")] = "clemente",
    spare_pods: Annotated[str, typer.Option(help="A count, or a share of those active.")] = "2%",
    as_json: Json = False,
) -> None:
    """Show how many pods and GPUs it takes to keep this many GPUs training."""
    from rollout.model.errors import suggest
    from rollout.model.text import count
    from rollout.model.values import CountOrShare
    from rollout.planning.forecast.sizing import pods_for

    platforms = common.home_of(context).platforms
    if platform not in platforms:
        raise InputError(f"--platform {platform}: unknown platform. {suggest(platform, platforms)}")
    try:
        share = CountOrShare.parse(spare_pods)
    except ValueError as error:
        raise InputError(f"--spare-pods: {error}") from None
    profile = platforms[platform]
    active, spare = pods_for(active_gpus, profile, share)
    pods = active + spare
    gpus, megawatts = pods * profile.gpus, round(pods * profile.megawatts, 2)
    common.report(
        as_json,
        {"pods": pods, "gpus": gpus}
        | {"active_pods": active, "spare_pods": spare, "megawatts": megawatts},
        f"{count(pods, f'{platform} pod')}, {count(gpus, 'GPU')}, {megawatts:,} MW: {active:,} "
        f"that each train on {profile.gpus_needed} of {profile.gpus} GPUs, and {spare:,} spare.",
    )


def _what_if(database: "Database", jobs: Path) -> "Snapshot":
    from rollout.files.jobs import read_jobs
    from rollout.inventory.devices import gpus_of_pods, pods_of_nodes
    from rollout.model.jobs import Snapshot

    with database.read() as session:
        return Snapshot.of(read_jobs(jobs, gpus_of_pods(session), pods_of_nodes(session)))
