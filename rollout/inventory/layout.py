"""Loads which nodes each pod has, and keeps that in memory until the inventory changes."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.orm import QueryableAttribute, Session

from rollout.db.tables import IN_USE, DeviceRow, InventoryRevisionRow, PodRow
from rollout.model.platform import Kind
from rollout.planning.state import Pool

_MANY_NODES = 256


@dataclass(frozen=True, eq=False)
class Layout:
    """Holds the fleet's pods and nodes. It is shared, so nothing may change it."""

    fabrics: list[str]
    pools: Mapping[str, Pool]  # by pod, for each that has devices
    members: Mapping[Pool, list[str]]  # the pods that have compute trays, in order
    trays: Mapping[str, list[str]]  # by pod, in order
    pod_of: Mapping[str, str]  # by node
    excluded: frozenset[str]  # nodes

    def trays_by_pod(self, nodes: Sequence[str]) -> Mapping[str, int]:
        """Return how many of these nodes are in each pod."""
        if len(nodes) < _MANY_NODES:
            return self._count(nodes)
        return self._count_joined("\n".join(nodes))

    def _count(self, nodes: Sequence[str]) -> Mapping[str, int]:
        return Counter(filter(None, map(self.pod_of.get, nodes)))

    @cached_property
    def _count_joined(self) -> Callable[[str], Mapping[str, int]]:
        # A large replica rarely moves, and joining its nodes is quicker than looking each one up.
        return lru_cache(2048)(lambda names: self._count(names.split("\n")))


# With more names than this, reading the whole table is about as quick as looking each one up.
LONGEST_LIST = 1000
_loading = threading.Lock()
_latest: dict[int, Layout] = {}  # by revision; it has one entry at most


def at_least(column: QueryableAttribute[str], names: Collection[str]) -> ColumnElement[bool]:
    """Return a condition that these names meet. If they are many, every row meets it."""
    return column.in_(names) if len(names) <= LONGEST_LIST else true()


def layout_of(session: Session) -> Layout:
    """Return the layout as this transaction sees it."""
    revision = session.scalars(select(InventoryRevisionRow.revision)).one()
    with _loading:
        if (layout := _latest.get(revision)) is None:
            layout = _load(session)
            _latest.clear()
            _latest[revision] = layout
        return layout


def _load(session: Session) -> Layout:
    # The database joins the names into one string, because fetching a row for each node is slow.
    nodes = select(DeviceRow.pod, func.aggregate_strings(DeviceRow.node, "\n"))
    nodes = nodes.where(IN_USE, DeviceRow.kind == Kind.COMPUTE).group_by(DeviceRow.pod)
    trays = {pod: sorted(names.split("\n")) for pod, names in session.execute(nodes).all()}
    has_devices = select(DeviceRow.name).where(IN_USE, DeviceRow.pod == PodRow.name).exists()
    rows = select(PodRow.name, PodRow.fabric, PodRow.platform).where(has_devices)
    pools = {name: (fabric, platform) for name, fabric, platform in session.execute(rows)}
    members: dict[Pool, list[str]] = defaultdict(list)
    for pod in sorted(trays):
        members[pools[pod]].append(pod)
    excluded = select(DeviceRow.node).where(IN_USE, DeviceRow.excluded.is_not(None))
    return Layout(
        fabrics=sorted({fabric for fabric, _ in pools.values()}),
        pools=pools,
        members=dict(members),
        trays=trays,
        pod_of={node: pod for pod, names in trays.items() for node in names},
        excluded=frozenset(filter(None, session.scalars(excluded))),
    )
