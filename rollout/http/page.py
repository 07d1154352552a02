"""Serves the live page."""

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from rollout.http.guard import GuardedRoute

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)


@router.get("/", name="pages.fleet")
async def fleet(request: Request) -> HTMLResponse:
    return HTMLResponse(await request.state.site.pages.fleet())


@router.get("/rollouts/{rollout_id}", name="pages.rollout")
async def rollout(request: Request, rollout_id: str) -> HTMLResponse:
    return HTMLResponse(await request.state.site.pages.rollout(rollout_id))
