"""Adds a plan's Ethernet switches to its forecast."""

from collections.abc import Iterable, Sequence

from rollout.model.ethernet import BlockedSwitch, EthernetPlan
from rollout.model.events import Event
from rollout.model.policy import Policy
from rollout.planning.audit.cost import SLOWED, lost_gpu_hours
from rollout.planning.state import PlaneView


def peers_of(leaves: Iterable[Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """Return the pods that must go out with each pod, given the pods that each leaf serves."""
    sets: dict[str, set[str]] = {}
    for pods in (pods for pods in leaves if len(pods) > 1):
        joined = set(pods).union(*(sets.get(pod, ()) for pod in pods))
        sets |= dict.fromkeys(joined, joined)
    ordered = {id(pods): tuple(sorted(pods)) for pods in sets.values()}
    return {pod: ordered[id(pods)] for pod, pods in sets.items()}


def opening_planes(ethernet: EthernetPlan, pod_waves: int) -> list[PlaneView]:
    """Return the planner's view of the spines before the rollout, in waves after the pods'."""
    planes: dict[tuple[str, str, int], PlaneView] = {}
    for group in ethernet.spines:
        view = plane_view(ethernet, group.fabric, group.plane or "", pod_waves + group.wave)
        view = planes.setdefault(view.key, view)
        view.pending += len(group.switches)
        view.is_canary = group.wave <= ethernet.canary_waves
    return list(planes.values())


def plane_view(ethernet: EthernetPlan, fabric: str, plane: str, wave: int) -> PlaneView:
    times = ethernet.times
    takes = times.drain + times.restart + times.verify
    return PlaneView(fabric, plane, wave, ethernet.planes[fabric], times.stage, takes)


def as_planned(
    ethernet: EthernetPlan, waves: list[list[str]], policy: Policy, fault_free: list[Event]
) -> EthernetPlan:
    """Return the switches' part of a plan, given its waves of pods and a run with no faults."""
    wave_of = {pod: number for number, wave in enumerate(waves, start=1) for pod in wave}
    given_up = {
        p: e["reason"] for e in fault_free if e["event"] == "leaves_blocked" for p in e["pods"]
    }
    leaves = [
        group.model_copy(update={"wave": wave_of[group.pods[0]]})
        for group in ethernet.leaves
        if all(pod in wave_of for pod in group.pods)
    ]
    blocked = [
        BlockedSwitch(switch=name, reason=given_up[group.pods[0]])
        for group in leaves
        if len(group.pods) > 1 and group.pods[0] in given_up
        for name in group.switches
    ]
    slowed = [each for each in fault_free if each["event"] == SLOWED]
    return ethernet.model_copy(
        update={
            "leaves": leaves,
            "spines": [g.model_copy(update={"wave": len(waves) + g.wave}) for g in ethernet.spines],
            "blocked": ethernet.blocked + blocked,
            "lost_gpu_hours": round(lost_gpu_hours(slowed, 0.0), 1),
            "assumption": _assumption(ethernet, policy),
        }
    )


def _assumption(ethernet: EthernetPlan, policy: Policy) -> str | None:
    if not ethernet.spines:
        return None
    planes = min(ethernet.planes[group.fabric] for group in ethernet.spines)
    return (
        f"that assumes jobs wait for the network for {policy.ethernet.exposed_share} of each step "
        f"(ethernet.exposed_share), and so lose {policy.ethernet.share_lost(planes):.1%} of their "
        f"speed while one of {planes} planes is drained"
    )
