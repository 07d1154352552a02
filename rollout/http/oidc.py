"""Checks a token from the site's OpenID Connect issuer, and maps its groups to roles."""

import json
import ssl
from datetime import UTC, datetime
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import jwt

from rollout.files.site import OidcSettings
from rollout.model.device import is_secure
from rollout.model.errors import Unauthenticated, Unavailable
from rollout.service.roles import Principal, Role

# Never HS256, with which anyone could sign by the issuer's public key.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"]
_CLOCKS_DIFFER_BY = 30  # seconds
_TIMEOUT = 10  # seconds


def verify(token: str, settings: OidcSettings, ca_file: Path | None) -> dict[str, Any]:
    """Return a token's claims, if the issuer has signed it for us and it has not expired."""
    try:
        # A token that can't be valid must not make us call the issuer.
        if jwt.decode(token, options={"verify_signature": False}).get("iss") != settings.issuer:
            raise jwt.InvalidIssuerError(f"it is not from {settings.issuer}")
        key = _keys_of(settings.issuer, ca_file).get_signing_key_from_jwt(token)
        return jwt.decode(
            token,
            key,
            _ALGORITHMS,
            audience=settings.audience,
            issuer=settings.issuer,
            leeway=_CLOCKS_DIFFER_BY,
            options={"require": ["exp"]},
        )
    except (jwt.PyJWKClientConnectionError, OSError, HTTPException, json.JSONDecodeError) as error:
        raise Unavailable(
            f"The keys of {settings.issuer} can't be read: {error}. Try again, or use a token "
            "from `rollout token create`."
        ) from None
    except jwt.PyJWTError as error:
        raise Unauthenticated(f"The token is not valid: {error}. Sign in again.") from None


@lru_cache(maxsize=4)
def _keys_of(issuer: str, ca_file: Path | None) -> jwt.PyJWKClient:
    trust = ssl.create_default_context(cafile=ca_file)
    address = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
    with urlopen(address, timeout=_TIMEOUT, context=trust) as reply:
        found = json.load(reply)
    keys = found.get("jwks_uri") if isinstance(found, dict) else None
    if not (isinstance(keys, str) and is_secure(keys)):
        raise OSError(f"{address} has no `jwks_uri` that begins with https://")
    return jwt.PyJWKClient(keys, timeout=_TIMEOUT, ssl_context=trust)


def name_in(claims: dict[str, Any], settings: OidcSettings) -> str:
    name = claims.get(settings.name_claim)
    if not (isinstance(name, str) and name and name.isprintable()):
        raise Unauthenticated(
            f"The token has no `{settings.name_claim}` to name you by. Ask the issuer for that "
            "claim, or change api.oidc.name_claim in site.yaml."
        )
    if settings.name_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise Unauthenticated("The issuer has not verified the token's email address. Verify it.")
    return name


def expiry_of(claims: dict[str, Any]) -> datetime:
    return datetime.fromtimestamp(min(int(claims["exp"]), 2**33), UTC)


def principals_of(name: str, claims: dict[str, Any], settings: OidcSettings) -> list[Principal]:
    """Return each role that a token's groups give, lowest first, with the fabrics it holds in."""
    said = claims.get(settings.groups_claim)
    groups = said if isinstance(said, list) else [said]
    grants = [
        (Role[access.role.upper()], access.fabrics)
        for group, access in settings.groups.items()
        if group in groups
    ]
    by_fabrics = {}  # a higher role in the same fabrics replaces a lower one
    for role in sorted({role for role, _ in grants}):
        scopes = [fabrics for granted, fabrics in grants if granted >= role]
        fabrics = tuple(sorted({f for scope in scopes for f in scope})) if all(scopes) else ()
        by_fabrics[fabrics] = Principal(name, role, fabrics)
    return list(by_fabrics.values())
