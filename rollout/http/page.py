"""Serves the live pages."""

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

# Loaded with the server, so that the first visitor doesn't wait for its imports.
import rollout.service.page_views  # noqa: F401
from rollout.http.guard import GuardedRoute
from rollout.report.html.live import content_security_policy

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)
_HEADERS = {"Content-Security-Policy": content_security_policy()}


@router.get("/", name="pages.fleet")
async def fleet_page(request: Request) -> HTMLResponse:
    return HTMLResponse(await request.state.site.pages.fleet(), headers=_HEADERS)


@router.get("/rollouts/{rollout_id}", name="pages.rollout")
async def rollout_page(request: Request, rollout_id: str) -> HTMLResponse:
    return HTMLResponse(await request.state.site.pages.rollout(rollout_id), headers=_HEADERS)
