"""The commands that keep running (`serve`, `worker`, `emulate`), `doctor` and `db upgrade`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollout.cli import common
from rollout.cli.common import Json
from rollout.emulator.faults import BadBundle
from rollout.model.errors import InputError

app = typer.Typer()
db_app = typer.Typer(help="Look after the database.", no_args_is_help=True)

Metrics = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics there.")
]


@app.command()
def serve(
    context: typer.Context,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="[default: 7233, or any]")
    ] = None,
    ui_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="[default: 8233, or any]")
    ] = None,
    metrics: Metrics = None,
) -> None:
    """Run the embedded Temporal with its web UI, and a worker, until stopped."""
    import uvloop

    from workflows.worker.metrics import serving_metrics
    from workflows.worker.run import serve_embedded

    home = common.home_of(context)
    if home.site.temporal.address:
        raise InputError(
            f"{home.site_file}: temporal.address names another server. "
            "Run `rollout worker`, or remove that setting."
        )
    database = common.open_database(home)
    with serving_metrics(database, metrics):
        was_stopped = uvloop.run(serve_embedded(home, database, port, ui_port, common.show))
    if not was_stopped:
        common.show(f"The Temporal server died. See {home.temporal / 'server.log'}.", stderr=True)
        raise typer.Exit(common.ExitCode.FAILED)


@app.command()
def worker(
    context: typer.Context,
    fabric: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    metrics: Metrics = None,
) -> None:
    """Run a worker for the Temporal that site.yaml names, until stopped."""
    import uvloop

    from rollout.inventory.devices import fabric_names
    from rollout.model.errors import suggest
    from workflows.worker.metrics import serving_metrics
    from workflows.worker.run import serve_worker

    home = common.home_of(context)
    database = common.open_database(home)
    with database.read() as session:
        known = fabric_names(session)
    for name in fabric or ():
        if name not in known:
            raise InputError(
                f"--fabric {name}: the inventory has no such fabric. {suggest(name, known)}"
            )
    with serving_metrics(database, metrics):
        uvloop.run(serve_worker(home, database, fabric or (), common.show))


@app.command()
def doctor(
    context: typer.Context,
    bmcs: Annotated[int, typer.Option(min=1, max=500, help="How many to read.")] = 12,
    as_json: Json = False,
) -> None:
    """Check the database, Temporal, workers, the scheduler and some BMCs. Exits 1 on a fault."""
    import asyncio
    from dataclasses import asdict

    from rollout.report.text import plain, table
    from rollout.service.doctor import Doctor

    findings = asyncio.run(Doctor(common.home_of(context), bmcs).examine())
    is_well = all(each.ok for each in findings)
    rows = (
        (each.check, plain("ok", "green") if each.ok else plain("FAILED", "bold red"), each.detail)
        for each in findings
    )
    document = {"ok": is_well, "checks": [asdict(each) for each in findings]}
    common.report(as_json, document, table(("Check", "", "Found"), rows))
    raise typer.Exit(common.ExitCode.DONE if is_well else common.ExitCode.FAILED)


@app.command()
def emulate(
    context: typer.Context,
    pods: Annotated[int, typer.Option(min=1, max=20_000)] = 16,
    platform: Annotated[
        list[str] | None, typer.Option(help="Repeatable. [default: catalina and clemente]")
    ] = None,
    fabrics: Annotated[int, typer.Option(min=1)] = 1,
    dialect: Annotated[
        Literal["nvidia", "bmcweb"], typer.Option(help="That compute trays speak.")
    ] = "nvidia",
    capture: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND=FILE", help="Those devices answer as in it. Repeatable."),
    ] = None,
    jobs: Annotated[Path | None, typer.Option(help="Run these jobs, not the usual ones.")] = None,
    scheduler: Annotated[bool, typer.Option(help="Without one, no jobs run.")] = True,
    speed: Annotated[float, typer.Option(min=0.001, max=100_000, help="Times real time.")] = 100,
    seed: int = 0,
    random_faults: Annotated[bool, typer.Option(help="At the profiles' rates.")] = True,
    fault: Annotated[
        list[str] | None, typer.Option(metavar="DEVICE=FAULT", help="Globs work. Repeatable.")
    ] = None,
    bad_bundle: Annotated[
        BadBundle | None, typer.Option(help="What is wrong with the new release.")
    ] = None,
    gpu_hours_between: Annotated[
        float | None, typer.Option(min=1, max=1e12, help="Interruptions. [default: 50000]")
    ] = None,
    whole_rack: Annotated[
        bool, typer.Option("--whole-rack", help="With NVOS, network cards and power shelves.")
    ] = False,
    own_ports: Annotated[bool, typer.Option("--own-ports", help="A port for each BMC.")] = False,
    tls: Annotated[bool, typer.Option("--tls", help="Likewise, each with a certificate.")] = False,
    image_kib: Annotated[int, typer.Option(min=1, help="The size of each image.")] = 64,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="[default: any]", show_default=False)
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

    home = common.home_of(context)
    refuse_real_home(home)
    if jobs and not scheduler:
        raise InputError("--jobs needs a scheduler. Drop it or --no-scheduler.")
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
    from rollout.db.database import SCHEMA_REVISION, Database

    home = common.home_of(context)
    home.create()
    database = Database(home.database_url)
    before = database.revision()
    if before and before > SCHEMA_REVISION:
        raise InputError(f"The database has schema {before}, which is newer. Upgrade rollout.")
    if before != SCHEMA_REVISION:
        database.upgrade()
        with database.write() as session:
            common.operator(None).did(session, "db upgrade", SCHEMA_REVISION)
    common.report(
        as_json, {"schema": SCHEMA_REVISION}, f"The database has schema {SCHEMA_REVISION}."
    )
