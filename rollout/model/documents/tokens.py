"""Documents about the HTTP API's tokens."""

from typing import Literal

from pydantic import Field

from rollout.model.documents.base import Document, Timestamp

RoleName = Literal["viewer", "operator", "approver", "admin"]


class Token(Document):
    name: str
    role: RoleName
    fabrics: list[str]  # empty if it is for the whole site
    state: Literal["valid", "expired", "revoked"]
    created_at: Timestamp
    created_by: str
    expires_at: Timestamp
    revoked_at: Timestamp | None
    revoked_by: str | None


class NewToken(Token):
    token: str = Field(repr=False)  # shown this once
