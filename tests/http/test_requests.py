"""What the API does with large, repeated, frequent and malformed requests, and with files."""

import hashlib
import json
import os
import sqlite3
import ssl
from contextlib import closing
from datetime import UTC, datetime

import pytest
from aiohttp import web

from rollout import Conflict, FailedError, Invalid, Unavailable, connect
from rollout.emulator.certificates import Authority
from rollout.processes import free_port

from apis import running_api
from sites import ONE_TRAY, Site, rollout, web_server


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site") / "home", 5, profile=ONE_TRAY) as site:
        site.configure(api={"requests_per_minute": 60})
        with running_api(site.load().path) as site.api:
            yield site


@pytest.fixture
def admin(site, request):
    token = site.api.token(request.node.name)

    def send(method, path, **options):
        return site.api(token, method, path, **options)

    send.token = token
    return send


def test_a_long_list_comes_in_pages_that_agree_with_each_other(site, admin):
    whole, pages, query = site.ok("inventory", "list"), [], {"page_size": 2}
    assert admin("GET", "/v1/inventory").json() == whole
    while not pages or "next" in pages[-1]:
        pages.append(admin("GET", "/v1/inventory", params=query).json())
        query["cursor"] = pages[-1].get("next")
        site.ok("inventory", "exclude", whole["devices"][-1]["name"])
    assert [len(page["devices"]) for page in pages] == [2, 2, 1]
    assert [device for page in pages for device in page["devices"]] == whole["devices"]


def test_a_request_that_is_sent_again_with_its_key_does_nothing_more(site, admin):
    key = {"Idempotency-Key": "lift-1"}
    admin("POST", "/v1/halt", json={"revision": 3, "reason": "a leak"})
    first = admin("POST", "/v1/halt/lift", headers=key)
    admin("POST", "/v1/halt")
    assert admin("POST", "/v1/halt/lift", headers=key).json() == first.json()
    assert site.ok("status")["halt"]
    assert admin("POST", "/v1/halt/lift", headers=key, json={"reason": "x"}).status_code == 422
    site.ok("halt", "--lift")

    pin = {"json": {"select": ["pod=pod-02"]}}
    assert admin("POST", "/v1/pins", **pin).json() == admin("POST", "/v1/pins", **pin).json()
    lift = {"headers": {"Idempotency-Key": "lift-2"}, "json": {"select": ["pod=pod-03"]}}
    assert admin("POST", "/v1/pins/lift", **lift).status_code == 404
    site.ok("pin", "add", "--select=pod=pod-03")
    assert admin("POST", "/v1/pins/lift", **lift).status_code == 200  # a refusal is not kept


def test_a_token_is_shown_once_and_stored_nowhere(site, admin):
    body, key = {"name": "ada", "role": "viewer"}, {"Idempotency-Key": "token"}
    token = admin("POST", "/v1/tokens", json=body, headers=key).json()["token"]
    assert admin("POST", "/v1/tokens", json=body, headers=key).status_code == 409
    assert site.api(token, "GET", f"/v1/nothing/{token}?token={token}").status_code == 404
    assert token not in admin("GET", "/v1/tokens").text
    for path in filter(os.path.isfile, site.path.rglob("*")):
        assert token.encode() not in path.read_bytes(), path


def test_too_many_requests_are_refused_but_never_a_halt(site, admin):
    replies = [admin("GET", "/v1/rollouts") for _ in range(121)]  # they may span two minutes
    refusal = next(reply for reply in replies if reply.status_code == 429)
    assert 1 <= int(refusal.headers["Retry-After"]) <= 60
    assert admin("POST", "/v1/halt").json()["halted"]
    other = site.api.token("other")
    assert 429 in [site.api("wrong", "GET", "/v1/rollouts").status_code for _ in range(121)]
    assert site.api(other, "POST", "/v1/halt/lift").status_code == 200


def test_a_halt_gets_past_a_request_that_waits_for_the_write_lock(site, admin):
    with closing(sqlite3.connect(site.path / "inventory.db")) as importing:
        importing.execute("BEGIN IMMEDIATE")
        stream = {"headers": {"Accept": "application/x-ndjson"}, "stream": True}
        waiting = admin("POST", "/v1/devices/pod-01-c01/exclude", **stream).iter_lines(1)
        assert next(waiting) == b""
        assert "holds all the same" in admin("POST", "/v1/halt").json()["warning"]
    assert json.loads(list(waiting)[-1])["result"]["excluded"]
    site.ok("halt", "--lift")


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b'{"bundel": "x"}', 422, "bundel: unknown key. Did you mean 'bundle'?"),
        (b'{"bundle": "x", "policy": {"waves": ["2 %%"]}}', 422, "policy.waves[0]: '2 %%' is"),
        (b'{"bundle": "x", "jobs_file": "/etc/passwd"}', 422, "jobs_file: it should be an object"),
        (b'{"bundle": "\\ud800"}', 422, "half of a UTF-16 pair"),
        (b'{"bundle": ', 422, "not valid JSON"),
        (b"\xff\xfe\xfd", 422, "UTF-8"),
        (b"[" * 100_000, 422, "one JSON object"),
        (b" " * (2**20 + 1), 413, "over 1 MiB"),
        ((b" " * 2**16 for _ in range(17)), 413, "over 1 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_body_gets_its_place_and_its_fix(admin, body, status, said):
    reply = admin("POST", "/v1/plans", data=body)
    assert (reply.status_code, said in reply.json()["detail"]) == (status, True), reply.text


@pytest.mark.parametrize("time", ["9999-12-31T23:59-23:00", "0001-01-01T00:00+23:00", "2026-01-01"])
def test_a_time_that_has_no_place_in_utc_is_refused(admin, time):
    assert admin("GET", "/v1/log", params={"since": time}).status_code == 422


def test_a_manifest_can_name_no_file_on_the_server(site, admin):
    def sent(content, claimed=None):
        sha256 = claimed or hashlib.sha256(content).hexdigest()
        reply = admin("PUT", f"/v1/files/{sha256}", data=content)
        assert reply.status_code == (422 if claimed else 204)
        return {"name": "../../mine/bundle.yaml", "sha256": sha256}

    image = {"platforms": "small", "kind": "compute", "target": "bmc", "expect": {"X": "1"}}
    image["file"] = str(site.path / "site.yaml")
    manifest = sent(json.dumps({"name": "theft", "images": [image]}).encode())
    for images in ({}, {"images": None}):
        detail = admin("POST", "/v1/bundles", json={"manifest": manifest} | images).json()["detail"]
        assert detail.startswith("../../mine/bundle.yaml:1: images[0].file: `images` lacks")
    damaged = {image["file"]: sent(b"damaged", "1" * 64)}
    reply = admin("POST", "/v1/bundles", json={"manifest": manifest, "images": damaged})
    assert (reply.status_code, reply.json()["files"]) == (409, ["1" * 64])
    too_large = {"Content-Length": str(9 * 2**30)}
    assert admin("PUT", f"/v1/files/{'2' * 64}", headers=too_large).status_code == 413
    assert [path.name for path in (site.path / "uploads").iterdir()] == [manifest["sha256"]]


@pytest.mark.parametrize("name", ["a/b", "..", "%2F?#é", " <b>", "lift"])
def test_any_name_survives_a_path(site, admin, name):
    with connect(site.api.url, token=admin.token) as remote:
        until = datetime(2999, 1, 1, tzinfo=UTC)
        remote.freezes.add(name, until=until, select="pod=pod-01")
        with pytest.raises(Conflict):
            remote.freezes.add(name, until=until)
        assert [(each.name, each.until) for each in remote.freezes.lift(name)] == [(name, until)]


def test_another_address_needs_tls_and_a_client_needs_to_trust_it(tmp_path, start_api, monkeypatch):
    refusal = rollout(tmp_path, "api", "--host=0.0.0.0", "--port=0")
    assert (refusal.code, "--behind-proxy" in refusal.err) == (2, True)
    authority, both = Authority(tmp_path), tmp_path / "chain.pem"
    authority.issue("server", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    api = start_api(tmp_path, "--tls-cert", both, "--tls-key", both)
    server = connect(api.url, token=api.token("ada"))
    with server as remote, pytest.raises(Unavailable, match="SSL_CERT_FILE"):
        remote.rollouts.list()
    (tmp_path / "ca.pem").write_bytes(authority.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with server as remote:
        assert remote.rollouts.list() == []


def test_a_client_says_what_is_wrong_with_its_address_and_whether_it_sent_a_change():
    async def hang_up(request):
        request.transport.close()
        return web.Response()

    async def redirect(request):
        return web.Response(status=302, headers={"Location": "/login"})

    with web_server(hang_up) as dropping, web_server(redirect) as other:
        for url, error, said in [
            ("http://rollout.invalid", Invalid, "would expose the token"),
            ("https://ada:secret@rollout.invalid", Invalid, "no login in it"),
            (f"http://127.0.0.1:{free_port()}", Unavailable, "rollout api"),
            (other, Unavailable, "answered 302"),
            (dropping, FailedError, "may have been carried out"),
        ]:
            with pytest.raises(error, match=said), connect(url, token="t") as remote:
                remote.halt.place()


def test_a_local_command_is_recorded_under_the_systems_user(site, monkeypatch):
    for variable in ("USER", "LOGNAME", "SUDO_USER"):
        monkeypatch.setenv(variable, "someone-else")
    site.ok("inventory", "exclude", "pod-02-c01")
    assert site.ok("log")["commands"][-1]["by"] == os.popen("id -un").read().strip()
