"""Words the Ethernet switches' part of a plan and of a status."""

from collections import Counter
from collections.abc import Iterator, Mapping

from rollout.model.ethernet import EthernetPlan
from rollout.model.status import SwitchStatus
from rollout.model.text import count, some
from rollout.report.text import grouped, plain


def switch_count(number: int) -> str:
    return count(number, "switch", "switches")


def ethernet_facts(ethernet: EthernetPlan) -> list[tuple[str, object]]:
    """Return a plan's labelled rows about switches."""
    leaves, spines = (
        sum(len(group.switches) for group in groups)
        for groups in (ethernet.leaves, ethernet.spines)
    )
    rows: list[tuple[str, object]] = []
    if leaves:
        alone = len(ethernet.pods_only_for_leaves)
        more = f"; {count(alone, 'pod')} will go out for nothing else" if alone else ""
        rows.append(("Leaves", f"{leaves:,}, restarted while their pods are out{more}"))
    if spines:
        canary = "after a canary, " if ethernet.canary_waves else ""
        rows.append(("Spines", f"{spines:,}, {canary}one plane at a time while jobs run"))
        rows.append(("", f"the lost bandwidth costs {ethernet.lost_gpu_hours:,.0f} GPU-hours"))
        rows.append(("", ethernet.assumption or ""))
    if ethernet.up_to_date:
        rows.append(("Up to date", f"{switch_count(len(ethernet.up_to_date))}, left alone"))
    if ethernet.blocked:
        blocked = f"{switch_count(len(ethernet.blocked))} will not be upgraded as things stand"
        rows.append(("Blocked", plain(blocked, "bold red")))
    return rows


def spine_waves(ethernet: EthernetPlan) -> Iterator[tuple[int, int, str]]:
    """Yield each wave of spines, with its size and its planes."""
    for wave in sorted({group.wave for group in ethernet.spines}):
        groups = [group for group in ethernet.spines if group.wave == wave]
        names = [name for group in groups for name in group.switches]
        planes = list(dict.fromkeys(f"plane {group.plane} of {group.fabric}" for group in groups))
        yield wave, len(names), f"{some(planes, 2)}: {some(names, 3)}"


def switch_states(switches: Mapping[str, SwitchStatus]) -> Counter[str]:
    return Counter(switch.state for switch in switches.values())


def switches_given_up(switches: Mapping[str, SwitchStatus]) -> dict[str, list[str]]:
    """Group the switches that were blocked, skipped or quarantined by what happened."""
    return grouped(
        (name, f"{each.state}{', and left drained' * each.drained}: {each.reason}")
        for name, each in switches.items()
        if each.state in ("blocked", "quarantined", "skipped")
    )
