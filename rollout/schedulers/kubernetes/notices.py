"""Tell a workload's owner something, in an annotation and an Event."""

from contextlib import suppress
from http import HTTPStatus

from rollout.clock import utc_now
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.kubernetes.api import MANAGER, Api, annotations, each
from rollout.schedulers.kubernetes.kinds import STATEFUL_SET
from rollout.schedulers.kubernetes.owners import Owner
from rollout.schedulers.kubernetes.workloads import Workload

NOTICE = "rollout/notice"


def _records(workload: Workload) -> list[Owner]:
    """List the objects that carry a workload's notice: its top owner, or else its pods.

    The pods serve where other jobs share that owner, or we can't read it. They also serve for an
    operator's StatefulSet, since the operator may copy annotations into it and so restart it.
    """
    head = workload.head
    is_operators = head.kind == STATEFUL_SET and len(workload.chain) > 1
    if head.item and not workload.member and not is_operators:
        return [head]
    return [Owner.of_pod(pod) for pod in workload.pods]


def notice_of(workload: Workload) -> str | None:
    return next(filter(None, (annotations(r.item).get(NOTICE) for r in _records(workload))), None)


async def write_notice(api: Api, workload: Workload, notice: str) -> None:
    """Replace a workload's notice, or with an empty one, remove it."""
    stale = [r for r in _records(workload) if annotations(r.item).get(NOTICE, "") != notice]
    patch = {"metadata": {"annotations": {NOTICE: notice or None}}}
    await each(lambda record: api.patch(record.path, patch, [HTTPStatus.NOT_FOUND]), stale)
    if stale and notice:
        await post_event(api, workload, "NodesWanted", notice)


async def post_event(api: Api, workload: Workload, reason: str, message: str) -> None:
    """Add an Event for `kubectl describe` to show. It repeats an annotation, so it may fail."""
    now = f"{utc_now():%Y-%m-%dT%H:%M:%SZ}"
    for about in _records(workload)[:1]:
        version = about.path.partition("/namespaces/")[0].split("/", 2)[2]
        event = {
            "metadata": {"generateName": f"{MANAGER}-"},
            "involvedObject": {
                "apiVersion": version,
                "kind": about.kind.name,
                "namespace": workload.namespace,
                "name": about.name,
                "uid": about.uid,
            },
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        with suppress(SchedulerError):
            await api.call("POST", f"/api/v1/namespaces/{workload.namespace}/events", json=event)
