"""Talk to a site's own scheduler through the small JSON interface in docs/schedulers.md."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TypeVar

import aiohttp
from pydantic import BaseModel, Field, ValidationError, field_validator

from rollout.files.yaml_file import dotted, explain
from rollout.model.interruptions import Interruption
from rollout.model.jobs import Snapshot
from rollout.model.values import IGNORE_UNKNOWN_KEYS
from rollout.schedulers.base import ReadContext, Scheduler, SchedulerError, StartRefusedError

# Real seconds. This leaves time for a large fleet's state. Any call that times out is safe to
# repeat.
_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=10)
# Real seconds before an optional route that was missing is tried again.
_ASK_AGAIN_AFTER = 600.0


M = TypeVar("M", bound=BaseModel)


class _Interruptions(BaseModel):
    interruptions: list[Interruption]


class _State(Snapshot):
    takes_queries: bool = Field(default=False, exclude=True)  # it offers `POST /query`


class _Part(Snapshot):
    """Holds a reply to `POST /query`, in which a job may lack some or all of its replicas."""

    @field_validator("jobs", mode="before")
    @classmethod
    def _as_far_as_listed(cls, jobs: object) -> object:
        if not (isinstance(jobs, list) and all(isinstance(job, dict) for job in jobs)):
            return jobs
        return [job | {"min_replicas": None} for job in jobs if job.get("replicas") != []]


class _NotOfferedError(SchedulerError):
    """The scheduler does not implement this endpoint."""


class HttpScheduler(Scheduler):
    def __init__(
        self, session: aiohttp.ClientSession, url: str, token: str | None, read_context: ReadContext
    ) -> None:
        self._read_context = read_context
        self._session = session
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._last_state: tuple[bytes, _State] | None = None
        self._takes_no_notices_until = 0.0

    async def state(self) -> Snapshot:
        # It often hasn't changed, and a large fleet's takes long to parse.
        body = await self._call("GET", "/state")
        if self._last_state is None or self._last_state[0] != body:
            self._last_state = body, self._parse("/state", body, _State)
        snapshot = self._last_state[1]
        if all(job.movable for job in snapshot.jobs):
            return snapshot
        allowed = (await self._read_context()).overrides
        jobs = [
            job.model_copy(update={"movable": True})
            if job.name in allowed and job.can_restart
            else job
            for job in snapshot.jobs
        ]
        return snapshot.model_copy(update={"jobs": jobs})

    async def state_of(self, pods: Sequence[str], nodes: Sequence[str]) -> Snapshot:
        if self._last_state and self._last_state[1].takes_queries:
            with suppress(_NotOfferedError):
                body = await self._call("POST", "/query", {"pods": pods, "nodes": nodes})
                return self._parse("/query", body, _Part, "POST")
        return await self.state()

    async def interruptions(self, since: datetime) -> list[Interruption] | None:
        try:
            path = f"/interruptions?since={since.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
            return self._parse(path, await self._call("GET", path), _Interruptions).interruptions
        except _NotOfferedError:
            return None

    def _parse(self, path: str, body: bytes, model: type[M], method: str = "GET") -> M:
        try:
            return model.model_validate_json(body, context=IGNORE_UNKNOWN_KEYS)
        except ValidationError as error:
            location, problem = explain(error.errors()[0])
            raise SchedulerError(
                f"the scheduler's reply to {method} {self._url}{path} is not understood: "
                f"{dotted(location) or 'the body'}: {problem}"
            ) from None

    async def hold(self, nodes: Sequence[str], label: str) -> set[str]:
        if nodes:
            await self._call("POST", "/hold", {"nodes": nodes, "holder": label})
        return set()

    async def release(self, nodes: Sequence[str], label: str) -> set[str]:
        if nodes:
            await self._call("POST", "/release", {"nodes": nodes, "holder": label})
        return set()

    async def stop(self, op: str, job: str, replica: str) -> None:
        await self._call("POST", "/stop", {"op": op, "job": job, "replica": replica})

    async def start(
        self,
        op: str,
        job: str,
        replica: str,
        pods: Sequence[str],
        nodes: Sequence[str],
        holder: str,
    ) -> None:
        where = {"pods": pods, "nodes": nodes, "holder": holder}
        await self._call("POST", "/start", {"op": op, "job": job, "replica": replica, **where})

    async def tell_owner(self, job: str, notice: str) -> None:
        if time.monotonic() < self._takes_no_notices_until:
            return
        try:
            await self._call("POST", "/notice", {"job": job, "notice": notice})
        except _NotOfferedError:
            self._takes_no_notices_until = time.monotonic() + _ASK_AGAIN_AFTER

    async def end(self, job: str) -> None:
        await self._call("POST", "/end", {"job": job})

    async def _call(self, method: str, path: str, body: object = None) -> bytes:
        request = f"{method} {self._url}{path}"
        try:
            async with self._session.request(
                method,
                self._url + path,
                json=body,
                headers=self._headers,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                reply = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            why = str(error) or "it timed out"
            raise SchedulerError(f"the scheduler did not answer {request}: {why}") from None
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return reply
        text = reply[:200].decode(errors="replace")
        error_type = SchedulerError
        if path == "/start" and response.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            error_type = StartRefusedError
        elif response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.NOT_IMPLEMENTED):
            error_type = _NotOfferedError
        raise error_type(f"the scheduler answered {request} with {response.status}: {text}")
