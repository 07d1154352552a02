"""Signs a browser in to the live page, and out again."""

from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader

from rollout.http.guard import GuardedRoute, keep_signed_in
from rollout.http.sessions import COOKIE
from rollout.model.text import printable

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)
_TEMPLATES = Environment(loader=PackageLoader(__package__, "templates"), autoescape=True)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'"


@router.post("/login")
async def sign_in(request: Request) -> Response:
    form = parse_qs((await request.body()).decode(errors="replace"))
    # Only a path on this server, so that a link to the form can't send anyone elsewhere.
    request.state.next = "/" + form.get("next", [""])[0].lstrip("/\\ \t\r\n")
    guard, token = request.app.state.guard, form.get("token", [""])[0].strip()
    caller = await guard.counting_failures(request, guard.logins.by_token(token, "pages.fleet"))
    response = RedirectResponse(request.state.next, 303)
    keep_signed_in(request, response, caller)
    return response


@router.post("/logout")
async def sign_out() -> Response:
    response = RedirectResponse("/", 303)
    response.delete_cookie(COOKIE)
    return response


def refusal_page(request: Request, status: int, detail: str) -> Response:
    """Say why a page can't be shown. Without a valid token, offer the form to sign in."""
    page = _TEMPLATES.get_template("refusal.html").render(
        detail=printable(detail),
        asks_for_a_token=status in (401, 403),
        next=getattr(request.state, "next", request.scope["path"]),
    )
    return HTMLResponse(page, status, {"Content-Security-Policy": _POLICY})
