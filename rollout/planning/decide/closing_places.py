"""Shares out the places under `limits.pods_closing`.

A pod that shares a leaf keeps its place until its peers are free too. So places are kept for the
jobs on those peers, or the closed pods could fill the limit and all wait for ever.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from rollout.model.states import PodStep
from rollout.model.text import some
from rollout.planning.decide.context import DecisionContext
from rollout.planning.state import PodView


class ClosingPlaces:
    """Counts the closed pods during one decision. `jobs` gives the pods of each job waited for."""

    def __init__(self, context: DecisionContext, jobs: Mapping[str, Mapping[str, PodView]]) -> None:
        self._context, self._pods = context, context.state.pods
        self._closed = context.index.at[PodStep.CLOSING].keys() | context.rechecking
        self._closed_with: dict[str, set[str]] = defaultdict(set)  # its jobs' due pods, by pod
        for pods in (pods for pods in jobs.values() if any(pod.peers for pod in pods.values())):
            due = {name for name, pod in pods.items() if context.is_due(pod)}
            for name in due:
                self._closed_with[name] |= due
        leaves = {self._pods[name].peers for name in self._closed_with} - {()}
        setting = context.policy.limits.pods_closing
        self._limit = setting.of(context.state.fleet_size)
        if setting.is_share:
            self._limit = max([self._limit, *map(len, jobs.values()), *map(self._room_for, leaves)])
        for peers in sorted(leaves):
            needed = len(self._needed_by(peers))
            if needed > self._limit and context.are_prepared(self._pods[name] for name in peers):
                self._block(peers, f"which needs {needed} pods closed")
        self._kept = self._needed_beside(self._closed)

    def take(self, pods: list[PodView]) -> str | None:
        """Take places for one job's pods, or return why they must wait."""
        names, limit = {pod.name for pod in pods}, self._limit
        if len(names) > limit:
            return f"{len(names)} pods must be closed together, but limits.pods_closing is {limit}"
        beside = self._needed_beside(names)
        is_awaited = not self._kept.isdisjoint(names)
        wanted = names if is_awaited or not self._closed else names | beside | self._kept
        if len(self._closed | wanted) > limit:
            if is_awaited:
                self._block_if_stuck(names)
            return f"waits its turn to be closed (limits.pods_closing is {limit})"
        self._closed |= names
        self._kept |= beside
        return None

    def _needed_by(self, peers: Iterable[str]) -> set[str]:
        """Return the pods that must be closed to free these."""
        return {each for name in peers for each in self._closed_with.get(name, ())}

    def _room_for(self, peers: tuple[str, ...]) -> int:
        """Return the places that a leaf needs. A job that has left may have other pods closed."""
        sizes = [len(self._closed_with.get(name, ())) for name in peers]
        emptied = sum(name in self._closed and name not in self._closed_with for name in peers)
        return len(self._needed_by(peers)) + emptied * max(sizes)

    def _needed_beside(self, names: Iterable[str]) -> set[str]:
        return self._needed_by({peer for name in names for peer in self._pods[name].peers})

    def _block_if_stuck(self, names: set[str]) -> None:
        """Give up a leaf that waits for these pods, if no closed pod can ever free its place.

        That happens where jobs straddle leaves, so that each leaf needs the next one's pods closed.
        """
        open_and_busy = self._closed_with.keys() - self._closed
        closed = [self._pods[name] for name in sorted(self._closed)]
        if all(not open_and_busy.isdisjoint(pod.peers) for pod in closed):
            for pod in [pod for pod in closed if not names.isdisjoint(pod.peers)][:1]:
                self._block(pod.peers, "and their jobs are on other leaves too")

    def _block(self, peers: tuple[str, ...], why: str) -> None:
        together = f"{some(peers)} must be out together, {why}"
        self._context.block_leaves(peers, f"{together}; limits.pods_closing is {self._limit}")
