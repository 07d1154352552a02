"""Turns the service's errors into HTTP replies, and those back into errors."""

from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from rollout.http.signatures import load
from rollout.model.documents.directives import Convergence
from rollout.model.documents.rollouts import RepairPreview
from rollout.model.documents.site import Recovery
from rollout.model.errors import (
    Conflict,
    FailedError,
    Forbidden,
    InputError,
    Invalid,
    NotFound,
    Unauthenticated,
    Unavailable,
)
from rollout.model.plan import Plan
from rollout.service.confirmation import ConfirmationRequired


class TooLarge(Invalid):
    """A request or a file is over its limit."""


class TooManyRequests(Unavailable):
    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class FilesNeeded(Conflict):
    """A request names files that have not been uploaded."""

    def __init__(self, files: list[str]) -> None:
        super().__init__("Send each of `files` to PUT /v1/files/{sha256}, and repeat the request.")
        self.files = files


# A subclass goes before its base.
STATUS: dict[type[Exception], int] = {
    Unauthenticated: 401,
    Forbidden: 403,
    NotFound: 404,
    ConfirmationRequired: 409,
    FilesNeeded: 409,
    Conflict: 409,
    TooLarge: 413,
    TooManyRequests: 429,
    Unavailable: 503,
    Invalid: 422,
    InputError: 422,
    FailedError: 424,
}
_EVIDENCE: dict[str, Any] = {
    **{kind.__name__: kind for kind in (str, Plan, RepairPreview, Recovery, Convergence)},
    "list": list[RepairPreview],
}


class Problem(BaseModel):
    """Says why a request was refused, or why it failed."""

    error: str = Field(description="The name of the error's class in the Python API.")
    detail: str
    question: str | None = Field(None, description="What a person must agree to.")
    evidence: Any = None
    evidence_type: str | None = None
    revision: int | None = None
    files: list[str] | None = Field(None, description="The SHA-256 of each file to upload.")


def to_reply(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the status and the body for an error. One that we don't expect tells nothing."""
    kind = next((kind for kind in STATUS if isinstance(error, kind)), None)
    if kind is None:
        detail = "The server met a bug. Its log has the details. See `rollout log` for what ran."
        return 500, {"error": FailedError.__name__, "detail": detail}
    name = Invalid.__name__ if kind is InputError else kind.__name__
    body: dict[str, Any] = {"error": name, "detail": str(error)}
    if isinstance(error, ConfirmationRequired):
        body |= {"question": error.question, "revision": error.revision}
        body["evidence"] = to_jsonable_python(error.evidence)
        body["evidence_type"] = None if error.evidence is None else type(error.evidence).__name__
    if isinstance(error, FilesNeeded):
        body["files"] = error.files
    return STATUS[kind], body


def from_reply(body: object) -> Exception:
    """Return the error that a body describes. Raise ValueError if it is not one of ours."""
    problem = Problem.model_validate(body)
    if problem.question:
        kind = _EVIDENCE.get(problem.evidence_type or "")
        evidence = load(kind, problem.evidence) if kind else None
        return ConfirmationRequired(problem.question, evidence, problem.revision)
    if problem.files:
        return FilesNeeded(problem.files)
    kinds = {kind.__name__: kind for kind in STATUS}
    return kinds.get(problem.error, FailedError)(problem.detail)
