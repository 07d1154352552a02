"""Refuse requests in the ways that a real device does."""

import json
from typing import Any

from aiohttp import web


class RefusalError(Exception):
    """This carries a Redfish error reply out of a handler."""

    def __init__(self, status: int, message_id: str, message: str = "") -> None:
        info = {"MessageId": message_id} | ({"Message": message} if message else {})
        error = {"code": message_id, "@Message.ExtendedInfo": [info]}
        self.response = web.json_response({"error": error}, status=status)


def hang_up(request: web.BaseRequest) -> web.Response:
    """Drop the connection without an answer."""
    if request.transport:
        request.transport.abort()
    return web.Response()


def parse(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise RefusalError(400, "Base.1.18.MalformedJSON")
    return body
