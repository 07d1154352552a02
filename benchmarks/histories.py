"""How large a run's workflow histories and their payloads grew."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload

from rollout.files.home import Home
from workflows.client import connect


@dataclass
class Largest:
    events: int = 0
    payload_bytes: int = 0


def largest(home: Home) -> Largest:
    return asyncio.run(_largest(home))


async def _largest(home: Home) -> Largest:
    client, found = await connect(home), Largest()
    async for run in client.list_workflows():
        history = await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        sizes = (size for event in history.events for size in _payload_sizes(event))
        found.events = max(found.events, len(history.events))
        found.payload_bytes = max(found.payload_bytes, *sizes)
    return found


def _payload_sizes(value: object) -> Iterator[int]:
    if isinstance(value, Payload):
        yield len(value.data)
    elif isinstance(value, Message):
        for _, member in value.ListFields():
            yield from _payload_sizes(member)
    elif isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _payload_sizes(member)
