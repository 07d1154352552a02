"""Creates, finds and revokes the HTTP API's tokens."""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import TokenRow
from rollout.model.documents.tokens import NewToken, Token
from rollout.model.errors import Conflict, NotFound, suggest

PREFIX = "rollout_"  # tells ours from an OIDC token, and lets a scanner find one that has leaked


def digest_of(token: str) -> str:
    """Return what is stored for a token. It has 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


def create_token(
    session: Session,
    name: str,
    role: str,
    fabrics: Sequence[str],
    seconds: float,
    operator: Operator,
) -> NewToken:
    if any(each.name.casefold() == name.casefold() for each in list_tokens(session)):
        raise Conflict(f"{name} has a token. Run `rollout token revoke {name}` first.")
    token, now = PREFIX + secrets.token_urlsafe(32), utc_now()
    row = TokenRow(digest=digest_of(token), name=name, role=role, fabrics=sorted(set(fabrics)))
    row.created_at, row.created_by = now, operator.name
    row.expires_at = now + timedelta(seconds=seconds)
    session.add(row)
    operator.record(session, "token create", " ".join([name, role, *row.fabrics]))
    return NewToken(token=token, **dict(_described(row)))


def revoke_token(session: Session, name: str, operator: Operator) -> Token:
    """Revoke the newest token of this name. Doing so again changes nothing."""
    named = select(TokenRow).filter_by(name=name).order_by(TokenRow.created_at.desc())
    row = session.scalars(named).first()
    if row is None:
        hint = suggest(name, [each.name for each in list_tokens(session)])
        raise NotFound(f"No token is named {name!r}. {hint}")
    if row.revoked_at is None:
        row.revoked_at, row.revoked_by = utc_now(), operator.name
        operator.record(session, "token revoke", name)
    return _described(row)


def find_token(session: Session, digest: str) -> Token | None:
    row = session.get(TokenRow, digest)
    return _described(row) if row else None


def list_tokens(session: Session, with_past: bool = False) -> list[Token]:
    tokens = map(_described, session.scalars(select(TokenRow).order_by(TokenRow.created_at)))
    return [token for token in tokens if with_past or token.state == "valid"]


def _described(row: TokenRow) -> Token:
    state = "revoked" if row.revoked_at else "expired" if row.expires_at <= utc_now() else "valid"
    stored = {name: getattr(row, name) for name in Token.model_fields if name != "state"}
    return Token.model_validate(stored | {"state": state})
