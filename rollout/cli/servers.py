"""Defines the long-running `serve`, `worker` and `emulate`, and also `doctor` and `db upgrade`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollout.cli import common
from rollout.cli.common import Json
from rollout.emulator.faults import BadBundle
from rollout.model.errors import InputError

app = typer.Typer()
db_app = typer.Typer(help="Upgrade the database's schema.", no_args_is_help=True)

Metrics = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics at this address."),
]


@app.command()
def serve(
    context: typer.Context,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Temporal's port. [default: 7233, or any]")
    ] = None,
    ui_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The web UI's port. [default: 8233, or any]"),
    ] = None,
    metrics: Metrics = None,
) -> None:
    """Run the embedded Temporal with its web UI, and a worker, until stopped."""
    from rollout.service import servers

    servers.serve(common.home_of(context), port, ui_port, metrics, common.show)


@app.command()
def worker(
    context: typer.Context,
    fabric: Annotated[
        list[str] | None, typer.Option(help="Serve only this fabric. Repeatable.")
    ] = None,
    metrics: Metrics = None,
) -> None:
    """Run a worker for the Temporal that site.yaml names, until stopped."""
    from rollout.service import servers

    servers.work(common.home_of(context), fabric or (), metrics, common.show)


@app.command()
def doctor(
    context: typer.Context,
    bmcs: Annotated[int, typer.Option(min=1, max=500, help="How many BMCs to read.")] = 12,
    as_json: Json = False,
) -> None:
    """Check the database, Temporal, workers, the scheduler and some BMCs. Exits 1 on a fault."""
    from rollout.report.text import plain, table

    health = common.site_of(context).system.doctor(bmcs=bmcs)
    rows = (
        (each.check, plain("ok", "green") if each.ok else plain("FAILED", "bold red"), each.detail)
        for each in health.checks
    )
    common.report(as_json, health, table(("Check", "", "Found"), rows))
    raise typer.Exit(common.ExitCode.DONE if health.ok else common.ExitCode.FAILED)


@app.command()
def emulate(
    context: typer.Context,
    pods: Annotated[int, typer.Option(min=1, max=20_000, help="How many pods to emulate.")] = 16,
    platform: Annotated[
        list[str] | None,
        typer.Option(help="The pods' platform. Repeatable. [default: catalina and clemente]"),
    ] = None,
    fabrics: Annotated[int, typer.Option(min=1, help="How many fabrics to spread them over.")] = 1,
    dialect: Annotated[
        Literal["nvidia", "bmcweb"], typer.Option(help="The dialect that compute trays speak.")
    ] = "nvidia",
    capture: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND=FILE", help="Make one kind of device answer as in a capture. Repeatable."
        ),
    ] = None,
    jobs: Annotated[
        Path | None, typer.Option(help="Run the jobs in this file, not the default ones.")
    ] = None,
    scheduler: Annotated[
        bool, typer.Option(help="Emulate a scheduler. Without one, no jobs run.")
    ] = True,
    speed: Annotated[
        float, typer.Option(min=0.001, max=100_000, help="How many times faster than real time.")
    ] = 100,
    seed: Annotated[int, typer.Option(help="The seed for random times and faults.")] = 0,
    random_faults: Annotated[
        bool, typer.Option(help="Inject faults at the profiles' rates.")
    ] = True,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="DEVICE=FAULT", help="Give a device a fault. Globs work. Repeatable."),
    ] = None,
    bad_bundle: Annotated[
        BadBundle | None, typer.Option(help="Make the new bundle faulty in this way.")
    ] = None,
    gpu_hours_between: Annotated[
        float | None,
        typer.Option(
            min=1, max=1e12, help="Mean GPU-hours between interruptions. [default: 50000]"
        ),
    ] = None,
    interrupt_jobs: Annotated[
        bool, typer.Option("--interrupt-jobs", help="Make each interruption restart its replica.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Interrupt jobs with this trace's faults and repairs."),
    ] = None,
    whole_rack: Annotated[
        bool,
        typer.Option("--whole-rack", help="Also emulate NVOS, network cards and power shelves."),
    ] = False,
    planes: Annotated[
        int,
        typer.Option(min=0, max=16, help="Add Ethernet leaves, and this many planes of spines."),
    ] = 0,
    pods_per_leaf: Annotated[
        int, typer.Option(min=1, help="How many pods share each Ethernet leaf.")
    ] = 1,
    own_ports: Annotated[
        bool, typer.Option("--own-ports", help="Give each BMC a port of its own.")
    ] = False,
    tls: Annotated[
        bool, typer.Option("--tls", help="Give each BMC its own port and certificate.")
    ] = False,
    image_kib: Annotated[int, typer.Option(min=1, help="The size of each image.")] = 64,
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, help="The port to listen on. [default: any]", show_default=False
        ),
    ] = 0,
) -> None:
    """Run an emulated site until stopped. Writes its inventory, bundles and site.yaml."""
    import asyncio

    from rollout.cli.emulating import (
        add_faults,
        add_jobs,
        chosen_platforms,
        chosen_services,
        run_site,
    )
    from rollout.emulator.files import refuse_real_home
    from rollout.emulator.layout import lay_out
    from rollout.emulator.site import EmulatedSite
    from rollout.files.fault_trace import read_fault_trace

    home = common.home_of(context)
    refuse_real_home(home)
    for flag, given in (("--jobs", jobs), ("--interrupt-jobs", interrupt_jobs), ("--trace", trace)):
        if given and not scheduler:
            raise InputError(f"{flag} needs a scheduler. Drop it or --no-scheduler.")
    if pods_per_leaf > 1 and not planes:
        raise InputError("--pods-per-leaf needs Ethernet switches. Add --planes.")
    specs = lay_out(pods, chosen_platforms(home, platform or ["catalina", "clemente"]), fabrics)
    services = chosen_services(dialect, capture or ())
    site = EmulatedSite(
        specs,
        speed,
        seed,
        random_faults,
        scheduler,
        whole_rack,
        own_ports,
        tls,
        bad_bundle=bad_bundle,
        gpu_hours_between=gpu_hours_between,
        services=services,
        interrupt_jobs=interrupt_jobs,
        trace=read_fault_trace(trace) if trace else None,
        planes=planes,
        pods_per_leaf=pods_per_leaf,
    )
    if unused := services.keys() - {device.kind for device in site.devices.values()}:
        fix = "Add --whole-rack" if "power" in unused else "Name a --platform that has them"
        raise InputError(f"--capture: this site has no {min(unused)} devices. {fix}.")
    add_faults(site, fault or ())
    if scheduler:
        add_jobs(site, specs, jobs)
    asyncio.run(run_site(site, home, port, image_kib * 1024))


@db_app.command()
def upgrade(context: typer.Context, as_json: Json = False) -> None:
    """Bring the database to this version's schema. Stop the workers first."""
    schema = common.site_of(context).system.upgrade_database()
    common.report(as_json, {"schema": schema}, f"The database has schema {schema}.")
