"""The client against small servers, and against the replies of real devices."""

import asyncio
import math

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout.devices.api import LARGEST_REPLY, JsonApi
from rollout.devices.errors import DeviceError, LapsedError, NoAnswerError
from rollout.devices.keyring import Login
from rollout.devices.reading import Reader

from fleets import PLATFORMS

PENDING = {"MGX_ERoT_CPU_0": "Pending"}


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


@pytest.mark.parametrize(
    ("name", "kind", "members", "component", "version", "copies"),
    [
        ("gb200-compute-tray", "compute", 30, "HGX_FW_GPU_1", "97.00.72.00.00", {}),
        ("nvlink-switch-bmc", "switch", 11, "MGX_FW_BMC_0", "88.0002.1950", PENDING),
    ],
)  # fmt: skip
def test_real_devices_are_read(capture, name, kind, members, component, version, copies):
    dialect = PLATFORMS["gb200-nvl72"].dialect(kind)

    async def read(redfish):
        reader = Reader(redfish, dialect)
        await reader.probe()
        hardware = await reader.identity(None)
        assert (hardware.serial, hardware.manufacturer) == ("0000000000000", "NVIDIA")
        detectors = await reader.find_leak_detectors(dialect.leak_detectors)
        assert (await reader.tasks(), await reader.leaks(detectors)) == ([], [])
        assert await reader.background_copies() == copies
        for manager in (dialect.manager, *dialect.other_managers.values(), *dialect.back_when):
            assert await redfish.find(manager)
        if dialect.processors:
            assert len(await reader.members(dialect.processors, "*GPU*")) == 4
        return await reader.components()

    components = against(serving(capture(name)), read)
    assert (len(components), components[component].version) == (members, version)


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
    members = against(
        serving(bodies), lambda redfish: Reader(redfish, None).members("/redfish/v1/A")
    )
    assert [member["Id"] for member in members] == ["1", "2"]
    with pytest.raises(NoAnswerError, match="missing"):
        against(serving(bodies), lambda redfish: Reader(redfish, None).members("/redfish/v1/B"))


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
                with pytest.raises(DeviceError, match=r"307|leads off the device"):
                    await asyncio.to_thread(against, redirect, lambda r, link=link: r.get(link))

    asyncio.run(run())
    assert reached == []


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
            "/redfish/v1/up", {"Targets": []}, tmp_path / "image", "a.fwpkg", math.inf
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
            return redfish.push("/redfish/v1/up", tmp_path / "image", lease_until=0)
        if how == "upload":
            return redfish.upload("/redfish/v1/up", {}, tmp_path / "image", "a", lease_until=0)
        return redfish.post("/redfish/v1/reset", {"ResetType": "ForceOff"}, lease_until=0)

    with pytest.raises(LapsedError):
        against(handler, send)
    assert bodies == []
