"""Connect to Temporal, and send it the requests that commands need."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError
from temporalio.api.enums.v1 import IndexedValueType, TaskQueueType
from temporalio.api.operatorservice.v1 import (
    AddSearchAttributesRequest,
    ListSearchAttributesRequest,
)
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from rollout.control.state.memos import Memo
from rollout.files.home import Home
from rollout.model.errors import FailedError, Invalid, Unavailable
from workflows import contracts, markdown
from workflows.contracts import RolloutRef
from workflows.discovery import running_server

# The name by which code outside `workflows/` holds a connection, since it may not import the SDK.
Temporal = Client

_ANSWERS_WITHIN = 10.0  # seconds; an operator is waiting, and a healthy server needs under one
# Seconds. A poll lasts a minute, but Temporal lists a worker for five minutes after its last one.
_POLLED_WITHIN = 75.0
_RPC_TIMEOUT = timedelta(seconds=_ANSWERS_WITHIN)
# Temporal lists the running workflows first, and then the latest to end.
_MOST_MEMOS = 100
_ATTRIBUTES = {
    **{
        key.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD
        for key in contracts.KEYWORD_ATTRIBUTES
    },
    contracts.WAVE.name: IndexedValueType.INDEXED_VALUE_TYPE_INT,
}


@cache
def runtime() -> Runtime:
    """Return an SDK runtime that forwards the SDK's logs to Python's logging.

    By default the SDK logs to stdout. That corrupts --json output, and blocks once a pipe is full.
    """
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    logs = LoggingConfig(LoggingConfig.default.filter, forwarding)
    return Runtime(telemetry=TelemetryConfig(logging=logs))


async def connect(home: Home) -> Client:
    """Return a client, after making sure that its namespace has our search attributes."""
    settings = home.site.temporal
    embedded = running_server(home)
    address = settings.address or (embedded and embedded.address)
    if not address:
        raise Unavailable(
            f"No server is running in {home.path}, so there is no Temporal to run workflows. "
            "Start one with `rollout serve`, on the machine that has that folder."
        )
    api_key = home.secret("temporal.api_key", settings.api_key_env, settings.api_key_file)
    tls = _tls(home, api_key is not None)
    try:
        async with asyncio.timeout(_ANSWERS_WITHIN):
            client = await Client.connect(
                address, namespace=settings.namespace, api_key=api_key, tls=tls, runtime=runtime()
            )
            await register_attributes(client)
    except (RuntimeError, RPCError, TimeoutError, ValueError) as error:
        why = f": {error.message}" if isinstance(error, RPCError) else ""
        raise Unavailable(
            f"Temporal at {address} can't be used{why}. "
            "Check that it is running, and `temporal` in site.yaml."
        ) from None
    return client


def _tls(home: Home, has_api_key: bool) -> TLSConfig | bool:
    settings = home.site.temporal

    def read(key: str) -> bytes | None:
        file: Path | None = getattr(settings, key)
        try:
            return home.resolve(file).read_bytes() if file else None
        except OSError as error:
            place = f"{home.site_file}: temporal.{key}"
            raise Invalid(f"{place}: {file}: {error.strerror}. Check the path.") from None

    config = TLSConfig(read("ca_file"), settings.server_name, read("cert_file"), read("key_file"))
    return config if config != TLSConfig() else settings.tls or has_api_key


async def register_attributes(client: Client) -> None:
    """Add our search attributes, unless a query shows that they exist.

    The query comes first because Temporal Cloud lets no client list or add search attributes.
    """
    keys = (*contracts.KEYWORD_ATTRIBUTES, contracts.WAVE)
    try:
        query = " AND ".join(f"{key.name} IS NULL" for key in keys)
        await client.count_workflows(f"WorkflowId = '' AND {query}")
        await _check_attribute_types(client)
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT:
            raise
        try:
            await _add_attributes(client)
        except RPCError as refusal:
            names = ", ".join(key.name for key in contracts.KEYWORD_ATTRIBUTES)
            raise Unavailable(
                f"Temporal would not add our search attributes: {refusal.message}. Add {names} "
                f"as Keyword, and {contracts.WAVE.name} as Int, to {client.namespace}."
            ) from None


async def _known_attributes(client: Client) -> Mapping[str, int]:
    request = ListSearchAttributesRequest(namespace=client.namespace)
    return (await client.operator_service.list_search_attributes(request)).custom_attributes


async def _check_attribute_types(client: Client) -> None:
    """Raise Unavailable if one of our attributes has another type, which fails workflows."""
    try:
        known = await _known_attributes(client)
    except RPCError:
        return  # Temporal Cloud doesn't say
    for name, kind in _ATTRIBUTES.items():
        if known.get(name, kind) != kind:
            found, wanted = (
                IndexedValueType.Name(cast(Any, each)).removeprefix("INDEXED_VALUE_TYPE_").title()
                for each in (known[name], kind)
            )
            raise Unavailable(
                f"Temporal's namespace {client.namespace} has the search attribute {name} as "
                f"{found}, and rollout needs {wanted}. Remove it, or name another namespace."
            )


async def _add_attributes(client: Client) -> None:
    await _check_attribute_types(client)
    known = await _known_attributes(client)
    if missing := {name: kind for name, kind in _ATTRIBUTES.items() if name not in known}:
        await client.operator_service.add_search_attributes(
            AddSearchAttributesRequest(namespace=client.namespace, search_attributes=missing)
        )


async def running_workflows(client: Client, rollout_id: str) -> set[str]:
    """Return the ids of a rollout's running workflows. The list lags, and is empty on failure."""
    query = f"{contracts.ROLLOUT.name} = '{rollout_id}' AND ExecutionStatus = 'Running'"
    with suppress(RPCError):
        return {found.id async for found in client.list_workflows(query, rpc_timeout=_RPC_TIMEOUT)}
    return set()


async def is_running(client: Client, workflow_id: str) -> bool:
    try:
        description = await client.get_workflow_handle(workflow_id).describe(
            rpc_timeout=_RPC_TIMEOUT
        )
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise Unavailable(f"Temporal did not answer: {error.message}.") from None
        return False
    return description.status is WorkflowExecutionStatus.RUNNING


async def read_memos(client: Client) -> list[Memo]:
    """Return the memos of the rollouts that are running, and of those that ended last."""
    memos: dict[str, Memo] = {}
    query = f"WorkflowType = '{contracts.ROLLOUT_WORKFLOW}' AND ExecutionStatus != 'ContinuedAsNew'"
    try:
        async for found in client.list_workflows(
            query, limit=_MOST_MEMOS, rpc_timeout=_RPC_TIMEOUT
        ):
            with suppress(ValidationError):  # it has made no decision, or is an earlier version's
                memos.setdefault(found.id, Memo.model_validate(await found.memo()))
    except RPCError as error:
        raise Unavailable(f"Temporal's workflows can't be listed: {error.message}.") from None
    return list(memos.values())


async def terminate_workflows(client: Client, rollout_id: str, reason: str) -> None:
    """End the running workflows of a rollout."""
    query = f"{contracts.ROLLOUT.name} = '{rollout_id}' AND ExecutionStatus = 'Running'"
    with suppress(RPCError):
        async for found in client.list_workflows(query):
            with suppress(RPCError):  # it has just ended
                await client.get_workflow_handle(found.id).terminate(reason=reason)


async def wake(client: Client, rollout: RolloutRef) -> None:
    """Tell the rollout to read SQL now, and start its workflow if none is running."""
    try:
        await client.start_workflow(
            contracts.ROLLOUT_WORKFLOW,
            rollout,
            id=rollout.workflow_id,
            task_queue=contracts.CONTROL_QUEUE,
            start_signal=contracts.WAKE_SIGNAL,
            search_attributes=rollout.search_attributes,
            static_summary=markdown.summary(f"roll out {rollout.bundle}"),
            rpc_timeout=_RPC_TIMEOUT,
        )
    except RPCError as error:
        raise FailedError(
            f"The command is recorded, but Temporal did not hear of it: {error.message}. "
            "A worker will act on it once Temporal is back."
        ) from None


def address_of(client: Client) -> str:
    return f"{client.service_client.config.target_host}, namespace {client.namespace}"


async def workers_polling(client: Client, queue: str) -> set[str]:
    """Return the identities of the workers that serve a task queue now."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    try:
        pollers = (await client.workflow_service.describe_task_queue(request)).pollers
    except RPCError as error:
        raise Unavailable(str(error)) from None
    return {
        p.identity for p in pollers if time.time() - p.last_access_time.seconds < _POLLED_WITHIN
    }
