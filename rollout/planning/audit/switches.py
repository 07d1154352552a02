"""Checks the events of Ethernet switches against their rules. It shares no logic with the rest."""

from collections.abc import Callable, Container, Iterator

from rollout.model.events import Event
from rollout.model.text import some

LEAF_RULE, PLANE_RULE, DRAIN_RULE = "15", "16", "17"


class SwitchAuditor:
    """Follows each switch through its events. Each method yields a rule and how it was broken."""

    def __init__(self) -> None:
        self.restarting: dict[str, list[str]] = {}  # leaves, with their pods
        self._impaired: dict[str, tuple[str, str]] = {}  # spines, with their fabric and plane
        self._surveyed: dict[tuple[str, str], list[str]] = {}  # the other impaired planes
        self._ours: set[str] = set()
        self._empty: set[str] = set()
        self._unverified: set[str] = set()
        self._given_up: set[str] = set()  # which someone may since have put back in service

    def check(self, event: Event, drained_pods: Container[str]) -> Iterator[tuple[str, str]]:
        handlers: dict[str, Callable[[], Iterator[tuple[str, str]] | None]] = {
            "plane_surveyed": lambda: self._surveyed.update({_plane(event): event["impaired"]}),
            "switch_inherited": lambda: self._ours.add(event["switch"]),
            "switch_out_already": lambda: self._find_out_of_service(event["switch"]),
            "switch_empty": lambda: self._empty.add(event["switch"]),
            "switch_verified": lambda: self._verify(event["switch"]),
            "switch_undrained": lambda: self._forget(event["switch"]),
            "switch_quarantined": lambda: self._give_up(event["switch"]),
            "switch_blocked": lambda: self._give_up(event["switch"]),
            "recovered": self._impaired.clear,
            "switch_action": lambda: self._act(event, drained_pods),
        }
        yield from (handlers[event["event"]]() if event["event"] in handlers else None) or ()

    def _verify(self, switch: str) -> None:
        self._unverified.discard(switch)
        self.restarting.pop(switch, None)

    def _give_up(self, switch: str) -> None:
        """Stop tracking a switch that has failed. The surveys show whether it is still impaired."""
        self.restarting.pop(switch, None)
        self._impaired.pop(switch, None)
        self._given_up.add(switch)

    def _find_out_of_service(self, switch: str) -> None:
        self._unverified.add(switch)
        self._given_up.discard(switch)

    def _forget(self, switch: str) -> None:
        self._impaired.pop(switch, None)
        self._ours.discard(switch)
        self._empty.discard(switch)

    def _act(self, event: Event, drained_pods: Container[str]) -> Iterator[tuple[str, str]]:
        switch, action = event["switch"], event["action"]
        if action == "drain":
            if switch in self._given_up:
                self._given_up.remove(switch)
                self._unverified.discard(switch)
            if switch not in self._unverified:  # or it is out of service already
                yield from self._check_planes(_plane(event))
            self._ours.add(switch)
            self._impaired[switch] = _plane(event)
        elif action == "restart" and event.get("pods"):
            if busy := [pod for pod in event["pods"] if pod not in drained_pods]:
                yield LEAF_RULE, f"it was restarted while {some(busy)} was not out and drained"
            self.restarting[switch] = event["pods"]
        elif action == "restart":
            if switch not in self._empty:
                yield DRAIN_RULE, "it was restarted before its traffic was seen to have gone"
            self._unverified.add(switch)
        elif action == "undrain":
            if switch not in self._ours:
                yield DRAIN_RULE, "the drain that was lifted was not ours"
            if switch in self._unverified:
                yield DRAIN_RULE, "it was undrained before it was verified"

    def _check_planes(self, own: tuple[str, str]) -> Iterator[tuple[str, str]]:
        others = {plane for fabric, plane in self._impaired.values() if fabric == own[0]}
        if own not in self._surveyed:
            yield PLANE_RULE, "it was drained before the other planes had been read"
        elif impaired := sorted({*others, *self._surveyed[own]} - {own[1]}):
            yield PLANE_RULE, f"it was drained while plane {some(impaired)} was impaired"


def _plane(event: Event) -> tuple[str, str]:
    return event["fabric"], event["plane"]
