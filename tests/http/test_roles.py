"""Every route against every role and every kind of bad token, from the table of routes."""

import re
from datetime import timedelta

import pytest
from fastapi import APIRouter
from starlette.testclient import TestClient

from rollout import Role
from rollout.files.home import Home
from rollout.http.app import make_app
from rollout.http.guard import GuardedRoute
from rollout.http.routes import ROUTES, UPLOAD_PATH, Route
from rollout.service.host import Host
from rollout.service.roles import LEAST_ROLE

from apis import running_api
from sites import rollout

EVERY_ROUTE = [
    *ROUTES,
    Route("PUT", UPLOAD_PATH, "files.upload"),
    Route("GET", "/", "pages.fleet"),
    Route("GET", "/rollouts/{id}", "pages.rollout"),
]
# Written out apart from the code's own table, so that lowering a role there fails here.
APPROVERS = {
    *("halt/lift", "recover", "bundles/x/promote", "bundles/x/lift-ban", "rollouts/x/approve"),
    *("targets", "targets/clear", "pins/lift", "freezes/x/lift"),
}
ADMINS = {"tokens", "tokens/x/revoke", "inventory/import", "devices/x/replace"}


def path_of(route):
    return re.sub(r"{\w+}", "x", route.path)


def least_role(route):
    path = path_of(route).removeprefix("/v1/")
    if path in ADMINS:
        return Role.ADMIN
    if route.only_reads:
        return Role.OPERATOR if path == "converge" else Role.VIEWER
    return Role.APPROVER if path in APPROVERS else Role.OPERATOR


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with running_api(tmp_path_factory.mktemp("home")) as api:
        yield api


def send(api, token, route):
    """Send a request that is wrong in itself, so that one which is let in changes nothing."""
    return api(token, route.method, path_of(route), data=None if route.only_reads else b"[]")


def test_every_use_case_has_a_route_in_the_openapi_document(api):
    paths = api(None, "GET", "/openapi.json").json()["paths"]
    listed = {each["operationId"]: each for path in paths.values() for each in path.values()}
    local = {"system.upgrade_database", "pages.fleet", "pages.rollout"}
    assert listed.keys() == {action for action in LEAST_ROLE if "(" not in action} - local
    for route in ROUTES:
        assert listed[route.action]["x-role"] == least_role(route).name.lower()


@pytest.mark.parametrize("role", Role)
def test_each_role_gets_its_routes_and_no_others(api, role):
    name = role.name.lower()
    token = api.token(name, name)
    statuses = {route: send(api, token, route).status_code for route in EVERY_ROUTE}
    above = [route for route in EVERY_ROUTE if least_role(route) > role]
    assert [route for route, status in statuses.items() if status == 403] == above
    assert set(statuses.values()) <= {200, 403, 404, 422}
    logged = rollout(api.home, "log", "--by", name, "--json").json["commands"]
    assert [each["command"] for each in logged] == [f"refused {route.action}" for route in above]


def test_no_route_takes_a_missing_unknown_expired_or_revoked_token(api):
    revoked = api.token("gone")
    assert api(revoked, "GET", "/v1/rollouts").json() == {"rollouts": []}
    assert rollout(api.home, "token", "revoke", "gone").code == 0
    expired = api.token("late", lasts=timedelta(0))
    for token, why in [
        (None, "Send a token|Sign in"),
        (revoked[:-1], "not valid"),
        (expired, "expired"),
        (revoked, "revoked"),
    ]:
        for route in EVERY_ROUTE:
            reply = send(api, token, route)
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
            assert re.search(why, reply.json()["detail"])
    logged = rollout(api.home, "log", "--by=gone", "--command=refused halt.place", "--json").json
    assert ["was revoked" in each["reason"] for each in logged["commands"]] == [True]


def test_the_pages_cookie_opens_nothing_else_and_ends_with_its_token(api):
    token = api.token("wall")
    form = {"token": token, "next": "//elsewhere.example/"}
    signed_in = api(None, "POST", "/login", data=form, allow_redirects=False)
    assert signed_in.headers["Location"] == "/elsewhere.example/"
    assert token not in str(signed_in.headers)
    cookies = signed_in.cookies
    assert api(None, "GET", "/", cookies=cookies).status_code == 200
    assert api(None, "POST", "/v1/halt", cookies=cookies).status_code == 401
    assert api(cookies["rollout_session"], "POST", "/v1/halt").status_code == 401
    rollout(api.home, "token", "revoke", "wall")
    assert api(None, "GET", "/", cookies=cookies).status_code == 401


def test_a_route_that_is_not_in_the_role_table_is_refused_even_to_an_admin(api):
    host, forgotten = Host(Home(api.home)), APIRouter(route_class=GuardedRoute)
    app = make_app(host)
    forgotten.add_api_route("/v1/forgotten", lambda: "open", name="system.forgotten")
    app.include_router(forgotten)
    app.add_api_route("/v1/unnamed", lambda: "open")
    client = TestClient(app, headers={"Authorization": f"Bearer {api.token('root')}"})
    for path in ("/v1/forgotten", "/v1/unnamed"):
        assert client.get(path).status_code == 403
    host.close()
