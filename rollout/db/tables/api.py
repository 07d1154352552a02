"""Defines the tables that only the HTTP API needs."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from rollout.db.tables.base import Base


class TokenRow(Base):
    """Describes a token. The token itself is never stored, and no row is ever deleted."""

    __tablename__ = "tokens"
    digest: Mapped[str] = mapped_column(primary_key=True)  # the token's SHA-256
    name: Mapped[str]
    role: Mapped[str]
    fabrics: Mapped[list[str]]  # empty if it is for the whole site
    created_at: Mapped[datetime]
    created_by: Mapped[str]
    expires_at: Mapped[datetime]
    revoked_at: Mapped[datetime | None]
    revoked_by: Mapped[str | None]


class ReplyRow(Base):
    """Holds the reply to a request that had an Idempotency-Key."""

    __tablename__ = "replies"
    caller: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    request: Mapped[str]  # a digest of it
    at: Mapped[datetime]
    reply: Mapped[str | None]  # None until the request has been carried out
