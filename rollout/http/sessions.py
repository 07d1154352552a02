"""Signs and reads the cookie that keeps a browser signed in. It opens only the live page."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import jwt
from filelock import FileLock

from rollout.files.home import Home
from rollout.model.documents.tokens import NewToken, Token
from rollout.model.errors import Invalid, Unauthenticated
from rollout.service.host import digest_of
from rollout.service.roles import Principal, Role

COOKIE = "rollout_session"


@dataclass(frozen=True)
class Caller:
    """Says who has signed in. With single sign-on, they may have a higher role in some fabrics."""

    principals: list[Principal]  # the lowest role first, which has the most fabrics
    expires_at: datetime
    digest: str | None = None  # of their token, if it is one of ours

    @classmethod
    def with_token(cls, token: Token, digest: str) -> "Caller":
        principal = Principal(token.name, Role[token.role.upper()], tuple(token.fabrics))
        return cls([principal], token.expires_at, digest)

    @property
    def name(self) -> str:
        return self.principals[0].name


class Sessions:
    def __init__(self, home: Home) -> None:
        self._key = _key_in(home.path / "page.key")

    def issue(self, caller: Caller) -> str:
        claims = {"sub": caller.name, "exp": caller.expires_at, "digest": caller.digest}
        return jwt.encode(claims | {"fabrics": caller.principals[0].fabrics}, self._key, "HS256")

    def read(self, cookie: str) -> Caller:
        """Return a cookie's owner, as a viewer. Their token may have been revoked since."""
        try:
            claims = jwt.decode(cookie, self._key, ["HS256"])
        except jwt.PyJWTError:
            raise Unauthenticated("You have been signed out. Sign in again.") from None
        viewer = Principal(claims["sub"], Role.VIEWER, tuple(claims["fabrics"]))
        return Caller([viewer], datetime.fromtimestamp(claims["exp"], UTC), claims["digest"])


def sign_in_link(home: Home, url: str, token: NewToken) -> str:
    """Return a link that opens the page as a token's owner. It doesn't hold the token itself."""
    caller = Caller.with_token(token, digest_of(token.token))
    return f"{url}/?session={Sessions(home).issue(caller)}"


def _key_in(file: Path) -> bytes:
    """Read the signing key, and make it the first time. Servers that share a home share it."""
    try:
        with FileLock(f"{file}.lock"):
            file.touch(0o600)
            if not file.stat().st_size:
                file.write_bytes(secrets.token_bytes(32))
            return file.read_bytes()
    except OSError as error:
        raise Invalid(f"{file}: {error.strerror}. Run this as the home's owner.") from None
