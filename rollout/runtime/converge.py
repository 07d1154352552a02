"""Scans the fleet and plans its convergence, for the command and for a schedule alike."""

from collections.abc import Sequence

from rollout.control.operations import converging
from rollout.control.operations.converging import ConvergeWork
from rollout.control.operations.repairs import Allowances
from rollout.control.plans.gaps import find_gaps
from rollout.control.plans.switch_gaps import add_switch_gaps
from rollout.db.command_log import Operator
from rollout.inventory.selectors import select_whole_pods
from rollout.model.documents.inventory import Scanned
from rollout.model.jobs import Snapshot
from rollout.model.policy import Policy
from rollout.runtime.connections import Runtime
from rollout.runtime.repair import check_repairs
from rollout.runtime.scan import scan_fleet


async def scan_for_convergence(
    runtime: Runtime, selectors: Sequence[str], operator: Operator
) -> Scanned:
    """Scan the selected pods."""
    await runtime.database.run_read(select_whole_pods, selectors)  # which refuses single devices
    return await scan_fleet(runtime, selectors, operator)


async def plan_convergence(
    runtime: Runtime,
    selectors: Sequence[str],
    snapshot: Snapshot,
    policy: Policy | None = None,
    scanned: Scanned | None = None,
) -> ConvergeWork:
    """Compare the last scan with the targets, and plan the rollouts and repairs that are due."""
    database, home = runtime.database, runtime.home
    chosen = await database.run_read(select_whole_pods, selectors)
    scanned = scanned or Scanned()
    gaps = await database.run_read(find_gaps, chosen.pods, runtime.images, scanned.failed)
    await database.run_read(add_switch_gaps, gaps, chosen, scanned.failed)
    if scanned.warnings:
        gaps.found.needs_a_person["the scan"] = " ".join(scanned.warnings)
    checked, refused = await check_repairs(runtime, gaps.to_repair, snapshot, Allowances())
    gaps.found.needs_a_person |= {name: str(error) for name, error in refused.items()}
    # A pod's switch may have been refused, and its trays can't be freed without it.
    spoilt = {gaps.pod_of_switch.get(name) for name in refused}
    checked = [each for each in checked if each.device.pod not in spoilt]
    return await database.run_read(converging.plan_steps, gaps, checked, snapshot, home, policy)
