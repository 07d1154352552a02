"""Reads a trace of servers' faults and repairs, in the format of the InfiniteHBD trace."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rollout.files.text import read_text
from rollout.model.errors import InputError

DAY = 86_400.0


class _TraceEvent(BaseModel):
    node_id: str
    event_time: Annotated[float, Field(ge=0, le=36_500)]  # in days
    event_type: Literal["fault_start", "fault_end"]


@dataclass(frozen=True)
class Outage:
    at: float  # seconds from the trace's start
    lasts: float


@dataclass(frozen=True)
class FaultTrace:
    seconds: float
    outages: dict[str, list[Outage]]  # by server; one that never failed is not listed


def read_fault_trace(path: Path) -> FaultTrace:
    """Pair each fault with its server's next repair. One with no repair lasts to the end."""
    try:
        events = TypeAdapter(list[_TraceEvent]).validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        entry, *key = first["loc"] or [None]
        place = f"entry {entry + 1}, {'.'.join(map(str, key))}: " if isinstance(entry, int) else ""
        raise InputError(
            f"{path}: {place}{first['msg']}. A trace is a JSON list, in which each entry has a "
            "node_id, an event_time in days, and an event_type of fault_start or fault_end."
        ) from None
    end = max((each.event_time for each in events), default=0.0) * DAY
    began: dict[str, list[float]] = defaultdict(list)
    outages: dict[str, list[Outage]] = defaultdict(list)
    for each in sorted(events, key=lambda each: each.event_time):
        if each.event_type == "fault_start":
            began[each.node_id].append(each.event_time * DAY)
        elif began[each.node_id]:
            at = began[each.node_id].pop(0)
            outages[each.node_id].append(Outage(at, each.event_time * DAY - at))
    for server, times in began.items():
        outages[server] += [Outage(at, end - at) for at in times]
    if end < DAY or not any(outages.values()):
        raise InputError(f"{path}: a trace needs a fault_start, and must cover a day or more.")
    return FaultTrace(end, {server: its for server, its in outages.items() if its})
