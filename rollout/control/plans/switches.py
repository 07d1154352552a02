"""Work out which Ethernet switches a plan upgrades, and put the spines into waves."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache

from sqlalchemy.orm import Session

from rollout.db.tables import SwitchRow
from rollout.files.site import Site
from rollout.inventory.bundles import catalogue
from rollout.inventory.directives import pinned_switches
from rollout.inventory.layout import layout_of
from rollout.inventory.selectors import Selection
from rollout.inventory.switches import listed_switches, pods_of_leaves, spine_health, switch_rows
from rollout.model.ethernet import (
    OS,
    BlockedSwitch,
    EthernetPlan,
    SwitchGroup,
    is_version_of,
    switch_image,
)
from rollout.model.plan import PlannedChange
from rollout.model.states import Purpose
from rollout.planning.forecast.ethernet import peers_of
from rollout.planning.forecast.request import Request
from rollout.planning.planes import NO_OTHER_PLANE, SpineHealth, impaired_planes


@dataclass(frozen=True)
class SwitchChoice:
    """Names the switches that a plan is asked to upgrade."""

    bundles: Mapping[str, str] = field(default_factory=dict)  # by switch
    blocked: Mapping[str, str] = field(default_factory=dict)  # why, if one needs its bundle


def choose_switches(session: Session, bundle: str, selection: Selection) -> SwitchChoice:
    """Return the selected switches that a bundle has an image for.

    A leaf that is selected by itself brings its pods along. One that is selected by some of its
    pods can't take the others out.
    """
    release, selected = catalogue(session).release([bundle]), set(selection.pods)
    bundles, blocked = {}, {}
    for name, switch in listed_switches(session, selection.switches).items():
        if switch_image(release, switch.platform):
            bundles[name] = bundle
            others = [pod for pod in switch.pods if pod not in selected]
            if 0 < len(others) < len(switch.pods):
                blocked[name] = f"it also serves {others[0]}, which is not selected"
    return SwitchChoice(bundles, blocked)


class SwitchPlanner:
    """This sorts the chosen switches by what they need, and adds them to a plan's request."""

    def __init__(
        self, session: Session, choice: SwitchChoice, site: Site, purpose: Purpose
    ) -> None:
        self._session, self._site, self._purpose = session, site, purpose
        self._bundles, self._known = choice.bundles, catalogue(session)
        self._image = cache(lambda b, platform: switch_image(self._known.release([b]), platform))
        self._pods_of = pods_of_leaves(session, choice.bundles) if choice.bundles else {}
        self._up_to_date: list[str] = []
        self._blocked: dict[str, str] = {}
        self.to_do: dict[str, SwitchRow] = {}
        pinned = pinned_switches(session) if choice.bundles else {}
        for row in switch_rows(session, choice.bundles):
            image = self._image(choice.bundles[row.name], row.platform)
            if is_version_of(image, row.version) and not (row.failure or row.drained_by):
                self._up_to_date.append(row.name)
            elif why := choice.blocked.get(row.name) or pinned.get(row.name) or self._obstacle(row):
                self._blocked[row.name] = why
            else:
                self.to_do[row.name] = row

    @property
    def pods(self) -> set[str]:
        """Return the pods that must go out for their leaves."""
        return {pod for name in self.to_do for pod in self._pods_of.get(name, ())}

    def _obstacle(self, row: SwitchRow) -> str | None:
        site, in_inventory = self._site, layout_of(self._session).trays if not row.plane else {}
        if row.excluded is not None:
            return f"it is excluded: {row.excluded}"
        if row.is_drained and not row.drained_by:
            return "someone else has drained it. Once they have lifted that, scan it"
        if gone := [pod for pod in self._pods_of.get(row.name, ()) if pod not in in_inventory]:
            return f"it is listed for {gone[0]}, which has left the inventory. Import it again"
        if row.platform == "command" and not site.ethernet.command:
            return "it needs `ethernet.command` in site.yaml"
        if row.platform != "command" and not ("ethernet" in site.services and site.image_url):
            return "it needs a login under `ethernet`, and `image_url`, in site.yaml"
        bundle = self._bundles[row.name]
        stones = self._known.stones(self._known.release([bundle])) if not row.failure else []
        for stone in reversed(stones) if self._purpose.judges_its_bundle else ():
            if image := self._image(stone, row.platform):
                is_there = is_version_of(image, row.version)
                return None if is_there else f"it must be seen to run {stone} first. Roll that out"
        return None

    def add_to(self, request: Request, only_for_leaves: Collection[str]) -> None:
        """Add the switches to a request whose unfit pods are known.

        `only_for_leaves` are its pods whose trays need nothing. They stay only if a leaf does.
        """
        if not self._bundles:
            return
        for name in list(self.to_do):
            if unfit := [pod for pod in self._pods_of.get(name, ()) if pod in request.unfit]:
                self._block(name, f"{unfit[0]} can't go out, since {request.unfit[unfit[0]]}")
        needless = set(only_for_leaves) - self.pods
        request.selected = [pod for pod in request.selected if pod not in needless]
        leaves = self._leaves()
        with_own_leaf = {group.pods[0] for group in leaves if len(group.pods) == 1}
        for pod, peers in peers_of(group.pods for group in leaves).items():
            request.fleet[pod].peers = peers
            request.fleet[pod].only_for_peers = pod in only_for_leaves and pod not in with_own_leaf
        plan = EthernetPlan(leaves=leaves, times=self._site.ethernet.times)
        self._add_spines(plan, request)
        plan.blocked = [BlockedSwitch(switch=n, reason=why) for n, why in self._blocked.items()]
        plan.up_to_date = self._up_to_date if self._purpose is not Purpose.ROLLBACK else []
        plan.pods_only_for_leaves = sorted(set(only_for_leaves) - needless)
        request.ethernet = plan

    def _block(self, name: str, why: str) -> None:
        self._blocked[name] = why
        del self.to_do[name]

    def _leaves(self) -> list[SwitchGroup]:
        groups = defaultdict(list)
        for name, row in self.to_do.items():
            if not row.plane:
                groups[self._pods_of[name], row.fabric, self._bundles[name]].append(name)
        return [
            SwitchGroup(fabric=fabric, pods=list(pods), bundle=bundle, switches=names)
            for (pods, fabric, bundle), names in sorted(groups.items())
        ]

    def _add_spines(self, plan: EthernetPlan, request: Request) -> None:
        """Give each platform's canary a wave, and then one plane of every fabric to each wave.

        An impaired plane goes first, since no other can until it is healthy.
        """
        spines = [row for row in self.to_do.values() if row.plane]
        health: dict[str, list[SpineHealth]] = {row.fabric: [] for row in spines}
        unread = set()
        for row in switch_rows(self._session) if spines else ():
            if row.plane and row.fabric in health:
                health[row.fabric].append(spine_health(row))
                unread.update([] if row.version else [(row.fabric, row.plane)])
        impaired = {}
        for fabric, every in health.items():
            plan.planes[fabric] = len({spine.plane for spine in every})
            read = [spine for spine in every if (fabric, spine.plane) not in unread]
            impaired[fabric] = impaired_planes(read, request.policy.ethernet.links_down)
            request.warnings += [
                f"By the last scan, plane {plane} of {fabric} is impaired: {why}. No other plane "
                "of that fabric is drained until it is healthy."
                for plane, why in impaired[fabric].items()
            ]
        for row in (row for row in spines if plan.planes[row.fabric] == 1):
            self._block(row.name, NO_OTHER_PLANE)

        def order(row: SwitchRow) -> tuple[object, ...]:
            is_held_up = bool(impaired[row.fabric].keys() - {row.plane})
            return not row.failure, is_held_up, row.fabric, row.plane, row.name

        spines = sorted((row for row in spines if row.name in self.to_do), key=order)
        canaries = {row.platform: row for row in reversed(spines)}.values()
        first = sorted(canaries, key=order) if self._purpose.judges_its_bundle else []
        waves = {row.name: wave for wave, row in enumerate(first, start=1)}
        planes: dict[str, dict[str | None, int]] = defaultdict(dict)
        groups = defaultdict(list)
        for row in spines:
            if row.name not in waves:
                its = planes[row.fabric]
                waves[row.name] = its.setdefault(row.plane, len(first) + len(its) + 1)
            groups[waves[row.name], row.fabric, row.plane, self._bundles[row.name]].append(row.name)
        plan.canary_waves = len(first)
        plan.spines = [
            SwitchGroup(fabric=fabric, plane=plane, bundle=bundle, wave=wave, switches=names)
            for (wave, fabric, plane, bundle), names in sorted(groups.items())
        ]

    @property
    def changes(self) -> list[PlannedChange]:
        counts = Counter(
            (row.version, image.expect[OS][0])
            for name, row in self.to_do.items()
            if (image := self._image(self._bundles[name], row.platform))
        )
        return [
            PlannedChange(component=OS, old=old, to=to, devices=devices, direction="unknown")
            for (old, to), devices in counts.most_common()
            if old != to
        ]
