"""Makes a FastAPI endpoint of each route in the table, with its part of the OpenAPI document."""

import inspect
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Body, Path, Query, Request, Response

from rollout.http.errors import STATUS, Problem
from rollout.http.guard import GuardedRoute
from rollout.http.routes import ROUTES, UPLOAD_PATH
from rollout.http.signatures import SHA256, Signature, signature_of
from rollout.service.roles import LEAST_ROLE

_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": HTTPStatus(status).phrase}
    for status in sorted(set(STATUS.values()))
}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeat with the same key gets the first reply, and does nothing.",
    "schema": {"type": "string", "maxLength": 200},
}
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def api_router() -> APIRouter:
    router = APIRouter(route_class=GuardedRoute, responses=_PROBLEMS)
    for route in ROUTES:
        signature = signature_of(route)
        router.add_api_route(
            route.path,
            _endpoint(signature),
            methods=[route.method],
            responses={200: {"model": signature.reply}},
            **_described(route.action, signature.description, [_KEY] * (not route.only_reads)),
        )
    options = _described("files.upload", inspect.getdoc(_upload) or "", [])
    options["openapi_extra"]["requestBody"] = {"content": _BYTES}
    router.add_api_route(UPLOAD_PATH, _upload, methods=["PUT"], status_code=204, **options)
    return router


def _described(action: str, description: str, parameters: list[Any]) -> dict[str, Any]:
    role = LEAST_ROLE[action].name.lower()
    return {
        "name": action,
        "operation_id": action,
        "tags": [action.partition(".")[0]],
        "summary": description.partition("\n")[0],
        "description": f"{description}\n\nThe least role is `{role}`.",
        "openapi_extra": {"x-role": role, "security": [{"token": []}], "parameters": parameters},
    }


def _endpoint(signature: Signature) -> Any:
    model = signature.arguments

    async def endpoint(request: Request, arguments: Any = None, **in_path: str) -> Response:
        given = dict(arguments or model()) | in_path
        return await request.app.state.calls.answer(signature, request, given)  # type: ignore[no-any-return]

    def parameter(name: str, kind: Any, **default: Any) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, **default)

    if signature.route.only_reads:
        arguments = parameter("arguments", Annotated[model, Query()])
    elif any(field.is_required() for field in model.model_fields.values()):
        arguments = parameter("arguments", Annotated[model, Body()])
    else:
        arguments = parameter("arguments", Annotated[model, Body()], default=None)
    in_path = [parameter(name, str) for name in signature.in_path]
    parameters = [parameter("request", Request), *in_path, arguments]
    endpoint.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return endpoint


async def _upload(request: Request, sha256: Annotated[str, Path(pattern=SHA256)]) -> Response:
    """Send a file's bytes, for a later request to name. It is kept for six hours."""
    size = int(request.headers.get("content-length", 0))
    await request.app.state.uploads.receive(sha256, size, request.stream())
    return Response(status_code=204)
