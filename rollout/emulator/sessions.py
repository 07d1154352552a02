"""Log in to an emulated BMC, with Basic authentication or a session."""

import base64
import secrets

from aiohttp import web

from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Tray
from rollout.emulator.record import Violation
from rollout.emulator.refusal import RefusalError, parse
from rollout.emulator.resources import ROOT, SESSIONS

USERNAME = "admin"
# This is the lock-out captured from a real switch's BMC.
_LOCKED_AFTER, _LOCKED_FOR = 10, 600.0
# These limits have been seen on real BMCs.
_MOST_SESSIONS, _SESSION_LASTS = 8, 1800.0


def accepts(tray: Tray, username: object, password: object) -> bool:
    """Return whether a login is accepted. Too many bad ones in a row lock the account."""
    now = tray.world.timeline.now
    reverted = Fault.PASSWORD_REVERTS in tray.faults and tray.upgraded
    is_too_soon, tray.refuses_next_login = tray.refuses_next_login, False
    right = (username, password) == (USERNAME, tray.password or tray.world.password)
    if (
        right
        and not reverted
        and Fault.OTHER_PASSWORD not in tray.faults
        and now >= tray.locked_until
        and not is_too_soon
    ):
        tray.bad_logins = 0
        return True
    tray.bad_logins += 1
    tray.world.record.counts["bad_logins"] += 1
    if tray.bad_logins >= _LOCKED_AFTER:
        tray.locked_until = now + _LOCKED_FOR
        tray.violate(Violation.ACCOUNT_LOCKED)
    return False


def log_in(request: web.BaseRequest, tray: Tray) -> None:
    if token := request.headers.get("X-Auth-Token"):
        if tray.world.timeline.now < tray.sessions.get(token, 0):
            return
    elif basic := request.headers.get("Authorization", "").partition("Basic ")[2]:
        username, _, password = base64.b64decode(basic).decode(errors="replace").partition(":")
        if tray.has(Fault.ECHOES_PASSWORD):
            raise RefusalError(403, "Base.1.18.InsufficientPrivilege", f"{basic} ({password})")
        if accepts(tray, username, password):
            return
    raise RefusalError(401, "Base.1.18.NoValidSession")


async def open_session(request: web.BaseRequest, tray: Tray) -> web.Response:
    body = parse(await request.read())
    if not accepts(tray, body.get("UserName"), body.get("Password")):
        raise RefusalError(401, "Base.1.18.NoValidSession")
    if len(tray.sessions) >= _MOST_SESSIONS or tray.has(Fault.SESSIONS_FULL):
        raise RefusalError(503, "Base.1.18.SessionLimitExceeded")
    token = secrets.token_hex(8)
    lasts = _SESSION_LASTS if tray.has(Fault.SESSIONS_EXPIRE) else float("inf")
    tray.sessions[token] = tray.world.timeline.now + lasts
    tray.world.record.counts["sessions"] += 1
    uri = f"{ROOT}{SESSIONS}/{token}"
    headers = {"X-Auth-Token": token, "Location": uri}
    return web.json_response({"@odata.id": uri, "Id": token}, status=201, headers=headers)


def close_session(tray: Tray, token: str) -> web.Response:
    tray.sessions.pop(token, None)
    if tray.has(Fault.LOGOUT_REFUSED):
        raise RefusalError(401, "Base.1.18.NoValidSession")
    return web.Response(status=204)
