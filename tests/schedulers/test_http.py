import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout.schedulers.base import SchedulerError, StartRefusedError
from rollout.schedulers.http import HttpScheduler

from fleets import job
from sites import until


def call(url, use):
    async def run():
        async with aiohttp.ClientSession() as session:
            return await use(HttpScheduler(session, url, None))

    return asyncio.run(run())


def test_holds_are_relabelled_and_lifted_only_by_their_holder(make_site):
    async def use(scheduler):
        await scheduler.hold(["pod-01-c01"], "them")
        await scheduler.hold(["pod-01-c01", "pod-01-c02"], "us")
        await scheduler.hold(["pod-01-c02"], "us/reserved")
        await scheduler.release(["pod-01-c01", "pod-01-c02"], "us")
        return (await scheduler.state()).holds

    assert call(make_site(1).emulated.url, use) == {
        "pod-01-c01": "them",
        "pod-01-c02": "us/reserved",
    }


def test_a_start_needs_free_nodes_and_a_repeated_op_changes_nothing(make_site):
    site = make_site(2, [job("gang", "pod-01")], platform="hgx-h100")
    url, replica = site.emulated.url, site.scheduler.replicas["gang"][0]
    call(url, lambda s: s.stop("op1", "gang", "r0"))
    until(lambda: site.do(lambda: replica.state == "stopped"))
    call(url, lambda s: s.hold(["pod-01-c01"], "them"))
    with pytest.raises(StartRefusedError):
        call(url, lambda s: s.start("op2", "gang", "r0", ["pod-01"], ["pod-01-c01"], "us"))
    call(url, lambda s: s.start("op3", "gang", "r0", ["pod-02"], ["pod-02-c01"], "us"))
    call(url, lambda s: s.stop("op1", "gang", "r0"))
    assert (replica.pods, replica.stops) == (["pod-02"], 1)


def read_state(reply):
    async def handler(request):
        assert request.headers["Authorization"] == "Bearer token"
        return web.Response(text=reply)

    async def run():
        async with RawTestServer(handler) as server, aiohttp.ClientSession() as session:
            return await HttpScheduler(session, str(server.make_url("")), "token").state()

    return asyncio.run(run())


def test_keys_that_we_dont_know_are_passed_over():
    jobs = '[{"name": "a", "owner": "b", "replicas": [{"name": "r", "pods": ["p"], "rank": 1}]}]'
    assert read_state(f'{{"jobs": {jobs}, "holds": {{}}, "down": [], "x": 1}}').jobs[0].name == "a"


@pytest.mark.parametrize(
    "reply",
    [
        "<html>",
        '{"holds": {}, "down": []}',
        '{"jobs": null, "holds": {}, "down": []}',
        '{"jobs": [{"name": "a", "replicas": [{"name": "r"}]}], "holds": {}, "down": []}',
    ],
)
def test_a_state_that_is_not_understood_is_never_an_idle_fleet(reply):
    with pytest.raises(SchedulerError, match="not understood"):
        read_state(reply)
