"""Defines `rollout plan` and `capacity`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import BundleName, Json, Reason, Select
from rollout.model.errors import InputError
from rollout.model.events import Event
from rollout.model.text import count

app = typer.Typer()


@app.command()
def plan(
    context: typer.Context,
    bundle: BundleName,
    policy: Annotated[
        Path | None,
        typer.Option(help="A YAML file of waves and limits. [default: the site's]"),
    ] = None,
    select: Select = None,
    jobs: Annotated[
        Path | None, typer.Option(help="Plan for the jobs in this file, not the scheduler's.")
    ] = None,
    timeline: Annotated[
        Path | None, typer.Option(help="Write the events of one simulated run to this file.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Forecast other strategies too.")
    ] = False,
    mtbi: Annotated[
        float | None,
        typer.Option(
            metavar="GPU_HOURS",
            help="The mean time between interruptions. [default: the site's record, or 50000]",
        ),
    ] = None,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Plan the rollout of a bundle, and forecast its time and cost. It touches no device."""
    from rollout.files.yaml_file import load
    from rollout.model.policy import Policy
    from rollout.processes import collect_garbage_rarely
    from rollout.report.plan import plan_view
    from rollout.service.plans import PlanSpec

    collect_garbage_rarely()
    loaded = load(policy, Policy) if policy else None
    spec = PlanSpec(bundle=bundle, policy=loaded, select=select or [], compare=compare, mtbi=mtbi)
    on_timeline = partial(_write_timeline, timeline) if timeline else None
    site = common.site_of(context)
    made = site.plans.create(spec, jobs_file=jobs, on_timeline=on_timeline, reason=reason)
    common.report(as_json, made, plan_view(made))
    if not as_json:
        common.show(f"\nTo run it: rollout start {made.id}")


def _write_timeline(file: Path, events: list[Event]) -> None:
    try:
        file.write_text("".join(json.dumps(event) + "\n" for event in events))
    except OSError as error:
        raise InputError(f"--timeline {file}: {error.strerror}. Check the path.") from None


@app.command()
def capacity(
    context: typer.Context,
    active_gpus: Annotated[
        int, typer.Option(min=1, max=10**9, help="How many GPUs must train at once.")
    ],
    platform: Annotated[str, typer.Option(help="The name of a platform profile.")] = "clemente",
    spare_pods: Annotated[str, typer.Option(help="A count, or a share of the active pods.")] = "2%",
    as_json: Json = False,
) -> None:
    """Show how many pods and GPUs it takes to keep this many GPUs training."""
    size = common.site_of(context).plans.capacity(
        active_gpus, platform=platform, spare_pods=spare_pods
    )
    text = (
        f"{count(size.pods, f'{platform} pod')}, {count(size.gpus, 'GPU')}, {size.megawatts:,} MW: "
        f"{size.active_pods:,} that each train on {size.pod_gpus_training} of {size.pod_gpus} "
        f"GPUs, and {size.spare_pods:,} spare."
    )
    common.report(as_json, size, text)
