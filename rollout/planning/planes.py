"""Judges the planes of one Ethernet fabric, for the "one plane" rule."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from rollout.model.text import count
from rollout.model.values import CountOrShare

NO_OTHER_PLANE = "its fabric has no other plane to carry the traffic"


@dataclass(frozen=True)
class SpineHealth:
    """Holds what was last read from a spine, and the most that has ever been up on it."""

    name: str
    plane: str
    problem: str | None  # why it carries no traffic
    up: tuple[int, int]  # links and BGP sessions
    most: tuple[int, int]


def impaired_planes(spines: Iterable[SpineHealth], links_down: CountOrShare) -> dict[str, str]:
    """Return each impaired plane, with what is wrong with it.

    A plane should have what it has had before. It should also have as much as any plane with as
    many switches, which catches a link that has been down since before the first scan.
    """
    planes: dict[str, list[SpineHealth]] = defaultdict(list)
    for spine in spines:
        planes[spine.plane].append(spine)
    impaired = {}
    for plane, own in sorted(planes.items()):
        alike = [other for other in planes.values() if len(other) == len(own)]
        problems = [f"{spine.name} {spine.problem}" for spine in own if spine.problem]
        for which, noun in enumerate(("link", "BGP session")):
            up = sum(spine.up[which] for spine in own)
            usual = max(sum(spine.most[which] for spine in other) for other in alike)
            if usual - up > links_down.of(usual):
                short = next((s.name for s in own if s.up[which] < s.most[which]), None)
                where = f", as on {short}" if short else ""
                problems.append(f"it has {up:,} of {count(usual, noun)} up{where}")
        if problems:
            impaired[plane] = problems[0]
    return impaired


def why_not_plane(plane: str, planes: Collection[str], impaired: Mapping[str, str]) -> str | None:
    """Return why a plane's switches may not be drained, or None if they may."""
    if other := min(impaired.keys() - {plane}, default=None):
        return f"plane {other} is impaired: {impaired[other]}"
    return None if set(planes) - {plane} else NO_OTHER_PLANE
