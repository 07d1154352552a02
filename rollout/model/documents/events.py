"""A rollout's events, with a class for each kind of subject."""

from pydantic import ConfigDict

from rollout.model.documents.base import Document, Timestamp
from rollout.model.events import Event
from rollout.model.states import Answer, PauseCause, RolloutState


class RolloutEvent(Document):
    """Something that happened. Details that have no field here are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    t: float  # simulated seconds from the start
    event: str
    at: Timestamp


class StateEvent(RolloutEvent):
    """The rollout started, paused, resumed or ended, or an operator approved or halted it."""

    state: RolloutState | None = None  # how it ended
    cause: PauseCause | None = None
    by: str | None = None
    reason: str | None = None


class GateEvent(RolloutEvent):
    wave: int
    verdict: Answer
    reason: str


class PodEvent(RolloutEvent):
    """Any event whose name begins with `pod_`."""

    pod: str
    reason: str | None = None


class DeviceEvent(RolloutEvent):
    """An upload or a power action, or a device that was left behind."""

    pod: str
    device: str


class ReplicaEvent(RolloutEvent):
    """Any event whose name begins with `replica_`."""

    job: str
    replica: str


class JobEvent(RolloutEvent):
    """Any event whose name begins with `job_`. They are about jobs that can't be moved."""

    job: str


class SwitchEvent(RolloutEvent):
    """Any event whose name begins with `switch_`. They are about Ethernet switches."""

    switch: str
    reason: str | None = None


_STATE_EVENTS = ("started", "paused", "resumed", "approved", "aborted", "ended", "halted", "halt")
_BY_FIRST_WORD: dict[str, type[RolloutEvent]] = {
    "gate": GateEvent,
    "pod": PodEvent,
    "device": DeviceEvent,
    "replica": ReplicaEvent,
    "job": JobEvent,
    "switch": SwitchEvent,
    **dict.fromkeys(_STATE_EVENTS, StateEvent),
}


def typed_event(event: Event) -> RolloutEvent:
    first_word = event["event"].partition("_")[0]
    return _BY_FIRST_WORD.get(first_word, RolloutEvent).model_validate(event)
