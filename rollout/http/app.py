"""Assembles the web application, and turns every error into a reply."""

import json
import warnings
from importlib.metadata import version
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import PydanticJsonSchemaWarning
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout.files.yaml_file import dotted, explain
from rollout.http import page, sign_in
from rollout.http.calls import Calls
from rollout.http.endpoints import api_router
from rollout.http.errors import TooManyRequests, to_reply
from rollout.http.guard import Guard, GuardedRoute
from rollout.http.uploads import Uploads
from rollout.model.errors import FailedError, InputError, Invalid, NotFound
from rollout.service.host import Host

log = structlog.get_logger(__name__)

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_MOST_PROBLEMS_SHOWN = 10
_IN_JSON_TERMS = {
    **dict.fromkeys(
        ("model_type", "model_attributes_type", "dict_type"), "it should be an object."
    ),
    "list_type": "it should be a list.",
    "string_type": "it should be a string.",
}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore", category=PydanticJsonSchemaWarning):
            document = super().openapi()  # it can't show a default that is written like `10m`
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document


def make_app(host: Host) -> FastAPI:
    app = _App(
        title="rollout",
        version=version("rollout"),
        description="Firmware rollouts for GPU training fleets. See docs/api.md.",
        docs_url=None,  # those pages load scripts from the internet
        redoc_url=None,
        redirect_slashes=False,
    )
    app.router.route_class = GuardedRoute
    app.state.guard, app.state.uploads = Guard(host), Uploads(host.home.path / "uploads")
    app.state.uploads.remove_old()
    app.state.calls = Calls(host, app.state.guard.logins, app.state.uploads)
    for router in (api_router(), page.router, sign_in.router):
        app.include_router(router)
    app.add_api_route("/healthz", lambda: {"ok": True}, name="health", include_in_schema=False)
    expected = (InputError, FailedError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(_EveryRequest)
    return app


class _EveryRequest:
    """Routes by the path as it was sent, adds the common headers, and logs the outcome."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                caller, status = scope.get("state", {}).get("caller"), message["status"]
                # The route's name, and never the path or query, where a token may have been pasted.
                (log.debug if scope["method"] == "GET" and status < 400 else log.info)(
                    "request",
                    route=getattr(scope.get("route"), "name", None),
                    status=status,
                    by=caller and caller.name,
                    address=scope["client"] and scope["client"][0],
                )
            await send(message)

        scope["path"] = scope["raw_path"].decode("latin-1")
        await self._app(scope, receive, sending)


async def _refusal(request: Request, error: Exception) -> Response:
    status, problem = to_reply(_as_ours(request, error))
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, HTTPException) and error.status_code == 405:
        status, headers = 405, dict(error.headers or {})
    if isinstance(error, TooManyRequests):
        headers["Retry-After"] = str(error.retry_after)
    wants_a_page = "text/html" in request.headers.get("accept", "")
    if wants_a_page and not request.scope["path"].startswith("/v1/"):
        response = sign_in.refusal_page(request, status, problem["detail"])
    else:
        response = Response(json.dumps(problem), status, media_type="application/json")
    response.headers.update(headers)
    return response


def _as_ours(request: Request, error: Exception) -> Exception:
    if isinstance(error, RequestValidationError):
        return Invalid("\n".join(map(_described, error.errors()[:_MOST_PROBLEMS_SHOWN])))
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        return NotFound(f"No route takes {request.method} at that path. /openapi.json lists them.")
    if isinstance(error, HTTPException | ClientDisconnect):
        return Invalid("The request's body can't be read. Send one JSON object, in UTF-8.")
    return error


def _described(detail: Any) -> str:
    if detail["type"] == "json_invalid":
        return f"The body is not valid JSON, at character {detail['loc'][-1]}. Correct it."
    location, problem = explain(detail)
    place = dotted(location[1:]) or f"The {location[0]}"
    return f"{place}: {_IN_JSON_TERMS.get(detail['type'], problem)}"
