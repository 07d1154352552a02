"""Defines the tables for targets, pins and freezes. No row is ever deleted."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from rollout.db.tables.base import Base


class DirectiveRow(Base):
    """Holds what all three have: the pods that they apply to, an author, a reason and an end."""

    __abstract__ = True
    id: Mapped[int] = mapped_column(primary_key=True)
    selectors: Mapped[list[str]]
    author: Mapped[str]
    reason: Mapped[str | None]
    created_at: Mapped[datetime]
    until: Mapped[datetime | None]
    lifted_at: Mapped[datetime | None]
    lifted_by: Mapped[str | None]


class TargetRow(DirectiveRow):
    __tablename__ = "targets"
    bundle: Mapped[str] = mapped_column(ForeignKey("bundles.name"))


class PinRow(DirectiveRow):
    __tablename__ = "pins"


class FreezeRow(DirectiveRow):
    __tablename__ = "freezes"
    name: Mapped[str]
    starts_at: Mapped[datetime]
