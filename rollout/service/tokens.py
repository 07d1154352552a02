"""Creates, lists and revokes the HTTP API's tokens."""

import re
from collections.abc import Sequence

from sqlalchemy.orm import Session

from rollout.db import tokens
from rollout.inventory.devices import check_fabrics
from rollout.model.documents.tokens import NewToken, Token
from rollout.model.errors import Invalid, suggest
from rollout.model.values import parse_duration
from rollout.service.arguments import parsed
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case
from rollout.service.roles import Role

# Only ASCII and no spaces, so that no name in the log can pass for another, or for a schedule.
_NAME = re.compile(r"\w[\w.@+-]{0,119}", re.ASCII)


class Tokens(Resource[Calling]):
    name = "tokens"

    @use_case
    async def create(
        self,
        name: str,
        *,
        role: str,
        fabrics: Sequence[str] = (),
        expires: str = "90d",
        reason: str | None = None,
    ) -> NewToken:
        """Make a token, and return it this once. `name` goes on the record for all that it does."""
        if not _NAME.fullmatch(name):
            raise Invalid(
                f"{name[:40]!r} can't be a token's name. Use up to 120 letters, digits and . _ @ "
                "+ -, such as its owner's login name."
            )
        if role not in (roles := [each.name.lower() for each in Role]):
            raise Invalid(f"--role {role}: unknown role. {suggest(role, roles)}")
        if not (seconds := parsed("--expires", expires, parse_duration)):
            raise Invalid(f"--expires {expires}: it would never work. Give a time such as 90d.")
        limited_to = [fabrics] if isinstance(fabrics, str) else fabrics

        def create(session: Session) -> NewToken:
            check_fabrics(session, limited_to)
            operator = self._context.operator(reason)
            return tokens.create_token(session, name, role, limited_to, seconds, operator)

        return await self._context.write(create)

    @use_case
    async def revoke(self, name: str, *, reason: str | None = None) -> Token:
        """Stop a token from working, at once."""
        return await self._context.write(tokens.revoke_token, name, self._context.operator(reason))

    @use_case
    async def list(self, *, with_past: bool = False) -> list[Token]:
        """Return the valid tokens, oldest first. `with_past` adds the expired and the revoked."""
        return await self._context.read(tokens.list_tokens, with_past)
