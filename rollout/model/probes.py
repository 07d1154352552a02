"""Defines probes: a policy's own checks on the upgraded pods."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, FiniteFloat, field_validator, model_validator

from rollout.model.states import Answer
from rollout.model.values import Duration, FileModel, Name, written


class Probe(FileModel):
    """Checks the upgraded pods at each gate, with a command or a Prometheus query."""

    name: Name
    command: Annotated[list[str], Field(min_length=1)] | None = None
    prometheus: str | None = None
    query: Annotated[str, Field(min_length=1)] | None = None
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None
    token_env: Name | None = None
    deadline: Duration = written("10m")

    @field_validator("prometheus")
    @classmethod
    def _is_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://none")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise ValueError("it is not a server's URL. Write it like http://prometheus:9090.")
        if parts.username is not None:
            raise ValueError("a policy is stored, so it can't hold a login. Use `token_env`.")
        return url and url.rstrip("/")

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        if self.command and (self.prometheus or self.query or self.token_env or bounds):
            raise ValueError("it has a `command` and the keys of a query. Make them two probes.")
        if not self.command and not (self.prometheus and self.query and bounds):
            raise ValueError("it needs a `command`; or `prometheus`, `query` and a `min` or `max`.")
        if bounds != sorted(bounds):
            raise ValueError("its `min` is over its `max`, so it could never pass. Swap them.")
        return self


class ProbeResult(BaseModel):
    name: str
    verdict: Answer
    reason: str
    waived: bool = False  # an operator resumed knowing that it failed
