"""Keeps a caller who is limited to some fabrics inside them.

A use case that is in none of the sets below is a change to the whole site, and is refused.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.operations.canary_runs import find_schedule
from rollout.control.plans.plans import find_plan
from rollout.db.tables import DeviceRow, PlanRow, RolloutPodRow, RolloutSwitchRow
from rollout.inventory.selectors import select_devices
from rollout.model.documents.rollouts import RolloutSummary
from rollout.model.jobs import Job
from rollout.service.fabric_limits import check_pods, check_stored_selectors, pods_and_switches
from rollout.service.roles import LEAST_ROLE, Principal, Role

# What bears on every fabric may be read by anyone.
_SHARED = {
    *("system.status", "system.log", "system.names", "system.doctor", "pages.fleet"),
    *("bundles.list", "bundles.get", "plans.capacity", "interruptions.reliability"),
    *("targets.list", "pins.list", "freezes.list", "schedules.list", "schedules.get"),
}
# With no fabric among their selectors, these read the caller's own.
_NARROWED = {f"inventory.{each}" for each in ("list", "export", "as_of", "drift", "versions")}
# These return only the items that touch the caller's fabrics.
_FILTERED = {"rollouts.list", "pods.holds", "jobs.list", "interruptions.list"}
# These are judged by the pods that their arguments name.
_BY_ARGUMENTS = {
    *(f"inventory.{each}" for each in ("history", "scan", "exclude", "include", "retire")),
    *("inventory.replace", "inventory.probe", "plans.create", "plans.get", "pages.rollout"),
    *(f"rollouts.{each}" for each in ("status", "wait", "pod", "events", "audit", "outputs")),
    *(f"rollouts.{each}" for each in ("report", "start", "pause", "resume", "approve", "abort")),
    *(f"pods.{each}" for each in ("retry", "skip", "verify", "handoff", "repair", "repair_many")),
    *(f"schedules.{each}" for each in ("create", "pause", "resume", "trigger", "delete")),
    *("rollouts.rollback", "fleet.preview", "fleet.converge"),
}
# These find their subject first, and then call `check_pods` or `check_stored_selectors`.
_CHECK_THEMSELVES = {
    *("targets.set", "targets.clear", "pins.add", "pins.lift", "freezes.add", "freezes.lift"),
    *("jobs.allow", "jobs.disallow", "jobs.ready", "jobs.not_ready"),
}


def admit(session: Session, principal: Principal, action: str, arguments: dict[str, Any]) -> None:
    """Raise Forbidden if a call reaches outside the caller's fabrics. It may narrow `arguments`."""
    if action in _NARROWED:
        given = _listed(arguments["select"])
        if named := [each for each in given if each.startswith("fabric=")]:
            check_pods(session, principal, select_devices(session, named).names, selects=True)
        else:
            pods = select_devices(session, given).names if given else []
            if _own_pods(session, principal).isdisjoint(pods):
                check_pods(session, principal, pods)
            arguments["select"] = [*given, *(f"fabric={name}" for name in principal.fabrics)]
    elif action.startswith("schedules.") and action in _BY_ARGUMENTS:
        is_new = "select" in arguments
        given = (
            arguments["select"] if is_new else find_schedule(session, arguments["name"]).selectors
        )
        check_stored_selectors(session, principal, _listed(given))
    elif action in _BY_ARGUMENTS:
        pods = _pods_named(session, arguments)
        # A rollout that is partly in the caller's fabrics is theirs to read.
        if LEAST_ROLE[action] > Role.VIEWER or _own_pods(session, principal).isdisjoint(pods):
            check_pods(
                session, principal, pods, selects=not {"select", "spec"}.isdisjoint(arguments)
            )
    elif action not in _SHARED | _FILTERED | _CHECK_THEMSELVES:
        principal.require_whole_site(action)


def visible(session: Session, principal: Principal, action: str, result: Any) -> Any:
    """Return a call's result without the items that are wholly outside the caller's fabrics."""
    if action not in _FILTERED:
        return result
    own = _own_pods(session, principal)

    def pods_of(item: Any) -> Iterable[str]:
        if isinstance(item, RolloutSummary):
            columns = (RolloutPodRow.pod, RolloutSwitchRow.switch)
            return [
                n for c in columns for n in session.scalars(select(c).filter_by(rollout=item.id))
            ]
        return item.pods if isinstance(item, Job) else [item.pod]

    return [item for item in result if not own.isdisjoint(pods_of(item))]


def _own_pods(session: Session, principal: Principal) -> set[str]:
    return {name for name, fabric in pods_and_switches(session) if fabric in principal.fabrics}


def _pods_named(session: Session, arguments: dict[str, Any]) -> list[str]:
    """Return the pods and switches that a call is about. It refuses an unknown name itself."""
    if pod := arguments.get("pod"):
        return [pod]
    if plan_id := arguments.get("rollout_id") or arguments.get("plan_id"):
        if session.get(PlanRow, plan_id) is None:
            return []
        plan = find_plan(session, plan_id)
        in_waves = (pod for wave in plan.waves for pod in wave.pods)
        switches = [*plan.ethernet.switches, *plan.ethernet.up_to_date] if plan.ethernet else []
        return [*in_waves, *(each.pod for each in plan.blocked), *plan.up_to_date, *switches]
    names = [n for key in ("device", "devices", "names") for n in _listed(arguments.get(key))]
    pods = [device.pod if (device := session.get(DeviceRow, name)) else name for name in names]
    selectors = arguments["spec"].select if "spec" in arguments else arguments.get("select")
    if selectors is None or (names and not selectors):
        return pods
    return [*pods, *select_devices(session, selectors).names]


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
