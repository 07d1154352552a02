"""Test the HTTP client against small servers."""

import asyncio
import math
import socket
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout.devices.drivers.redfish import Reader
from rollout.devices.errors import DeviceError, LeaseExpiredError, NoAnswerError
from rollout.devices.transport.credentials import Login
from rollout.devices.transport.http import LARGEST_REPLY, JsonApi


def client(session, url):
    async def login():
        return Login("admin", "secret")

    async def trust():
        return True

    return JsonApi(session, url, "/redfish/", login, trust)


def against(handler, use):
    async def run():
        async with RawTestServer(handler) as server, aiohttp.ClientSession() as session:
            return await use(client(session, str(server.make_url(""))))

    return asyncio.run(run())


def serving(bodies):
    async def handler(request):
        body = bodies.get(request.path_qs) or bodies.get(request.path)
        return web.json_response(body or {}, status=200 if body else 404)

    return handler


def test_every_page_is_read_and_a_missing_list_is_not_an_empty_one():
    bodies = {
        "/redfish/v1/A": {
            "Members": [{"@odata.id": "/redfish/v1/A/1"}],
            "Members@odata.nextLink": "/redfish/v1/A?skip=1",
        },
        "/redfish/v1/A?skip=1": {"Members": [{"@odata.id": "/redfish/v1/A/2"}]},
        "/redfish/v1/A/1": {"Id": "1"},
        "/redfish/v1/A/2": {"Id": "2"},
        "/redfish/v1/B": {"Name": "no members"},
    }
    members = against(serving(bodies), lambda redfish: Reader(redfish).members("/redfish/v1/A"))
    assert [member["Id"] for member in members] == ["1", "2"]
    with pytest.raises(NoAnswerError, match="missing"):
        against(serving(bodies), lambda redfish: Reader(redfish).members("/redfish/v1/B"))


def test_credentials_follow_no_redirect_and_no_link_to_another_host():
    reached = []

    async def other_host(request):
        reached.append(request.path)
        return web.json_response({"Id": "other"})

    async def run():
        async with RawTestServer(other_host) as other:
            elsewhere = str(other.make_url("/redfish/v1"))

            async def redirect(request):
                raise web.HTTPTemporaryRedirect(elsewhere)

            for link in ("/redfish/v1", elsewhere, "/redfish/v1/%2e%2e/%2E%2E/other"):
                with pytest.raises(DeviceError, match="leads off the device"):
                    await asyncio.to_thread(against, redirect, lambda r, link=link: r.get(link))

    asyncio.run(run())
    assert reached == []


@pytest.mark.parametrize("status", [301, 302, 307, 308])
@pytest.mark.parametrize("location", ["/redfish/v1/", "v1/", "{base}/redfish/v1/"])
def test_a_redirect_on_the_device_is_followed_once(status, location):
    asked = []

    async def handler(request):
        asked.append(request.path)
        if request.path == "/redfish/v1":
            to = location.format(base=request.url.origin())
            return web.Response(status=status, headers={"Location": to})
        return web.json_response({"Id": "root"})

    async def twice(redfish):
        return [(await redfish.get("/redfish/v1"))["Id"] for _ in range(2)]

    assert against(handler, twice) == ["root", "root"]
    assert asked == ["/redfish/v1", "/redfish/v1/", "/redfish/v1/"]


def test_a_post_is_not_sent_again_where_the_redirect_may_mean_that_it_was_acted_on():
    asked = []

    async def handler(request):
        asked.append(request.path)
        return web.Response(status=303, headers={"Location": "/redfish/v1/done"})

    with pytest.raises(DeviceError, match="303"):
        against(handler, lambda redfish: redfish.post("/redfish/v1/reset", {}, math.inf))
    assert asked == ["/redfish/v1/reset"]


@pytest.mark.parametrize(
    ("link", "path"),
    [
        ("/mfwupdate", "/mfwupdate"),
        ("https://gateway/bmc/7/cgi-bin/uploadFile", "/cgi-bin/uploadFile"),
        ("/bmc/7/redfish/v1/Systems", "/redfish/v1/Systems"),
        ("/bmc/70/redfish/v1", "/bmc/70/redfish/v1"),  # below our own prefix, and so not device 70
        ("//elsewhere/redfish/v1", None),
        ("@elsewhere/redfish/v1", None),
        ("/../8/redfish/v1", None),
    ],
)
def test_any_path_on_the_device_is_accepted_and_no_other(link, path):
    redfish = client(None, "https://gateway/bmc/7")
    if path:
        assert redfish.path_of(link) == path
    else:
        with pytest.raises(DeviceError, match="leads off the device"):
            redfish.path_of(link)


@pytest.mark.parametrize("how", ["upload", "push"])
@pytest.mark.parametrize("stalls", [False, True])
def test_an_upload_is_cut_when_it_stalls_and_not_while_it_moves(tmp_path, monkeypatch, how, stalls):
    """The steady upload takes several times as long as a stall may last."""
    monkeypatch.setattr("rollout.devices.transport.http.UPLOAD_STALL", 1.0)
    (tmp_path / "image").write_bytes(bytes(48 * 2**20))

    async def handler(request):
        while not stalls and not request.content.at_eof():
            with suppress(asyncio.IncompleteReadError):
                await request.content.readexactly(2**19)
            await asyncio.sleep(0.03)
        while stalls and request.transport and not given_up:
            await asyncio.sleep(0.05)
        return web.json_response({"Id": "7"}, status=202)

    async def send(redfish):
        try:
            if how == "push":
                return await redfish.push("/up", tmp_path / "image", math.inf, 600)
            return await redfish.upload("/up", {}, tmp_path / "image", "a", math.inf, 600)
        finally:
            given_up.append(True)

    given_up = []
    if stalls:
        with pytest.raises(NoAnswerError, match="took none of the upload for 1 s"):
            against(handler, send)
    else:
        assert against(handler, send).body == {"Id": "7"}


def test_a_device_that_cant_be_reached_is_described_in_plain_words():
    async def run():
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            async with aiohttp.ClientSession() as session:
                await client(session, f"https://127.0.0.1:{closed.getsockname()[1]}").get("/a")

    with pytest.raises(NoAnswerError, match=r"^GET /a: no answer \(connection refused\)$"):
        asyncio.run(run())


def test_a_vast_reply_is_refused():
    async def vast(request):
        return web.Response(body=b" " * (LARGEST_REPLY + 1))

    with pytest.raises(DeviceError, match="over 8 MiB"):
        against(vast, lambda redfish: redfish.get("/redfish/v1"))


def test_an_upload_has_its_length_and_its_parameters_first(tmp_path):
    size = 3_000_000
    (tmp_path / "image").write_bytes(b"x" * size)
    seen = []

    async def handler(request):
        async for part in await request.multipart():
            length = 0
            while chunk := await part.read_chunk():
                length += len(chunk)
            seen.append((part.name, part.headers["Content-Type"], part.filename, length))
        return web.json_response({"length": request.content_length}, status=202)

    def upload(redfish):
        return redfish.upload(
            "/redfish/v1/up", {"Targets": []}, tmp_path / "image", "a.fwpkg", math.inf, 60
        )

    assert against(handler, upload).body["length"] > size
    assert seen == [
        ("UpdateParameters", "application/json", None, 15),
        ("UpdateFile", "application/octet-stream", "a.fwpkg", size),
    ]


@pytest.mark.parametrize("how", ["post", "upload", "push"])
def test_nothing_is_sent_once_the_lease_has_run_out(tmp_path, how):
    (tmp_path / "image").write_bytes(b"x")
    bodies = []

    async def handler(request):
        bodies.append(await request.read())
        return web.Response(status=204)

    def send(redfish):
        if how == "push":
            return redfish.push("/redfish/v1/up", tmp_path / "image", 0, 60)
        if how == "upload":
            return redfish.upload("/redfish/v1/up", {}, tmp_path / "image", "a", 0, 60)
        return redfish.post("/redfish/v1/reset", {"ResetType": "ForceOff"}, lease_until=0)

    with pytest.raises(LeaseExpiredError):
        against(handler, send)
    assert bodies == []
