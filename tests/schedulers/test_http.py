import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout.model.jobs import SchedulerContext
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.http import HttpScheduler


async def read_context():
    return SchedulerContext()


def read_state(reply):
    async def handler(request):
        assert request.headers["Authorization"] == "Bearer token"
        return web.Response(text=reply)

    async def run():
        async with RawTestServer(handler) as server, aiohttp.ClientSession() as session:
            return await HttpScheduler(
                session, str(server.make_url("")), "token", read_context
            ).state()

    return asyncio.run(run())


def test_keys_that_we_dont_know_are_passed_over():
    jobs = '[{"name": "a", "owner": "b", "replicas": [{"name": "r", "pods": ["p"], "rank": 1}]}]'
    assert read_state(f'{{"jobs": {jobs}, "holds": {{}}, "down": [], "x": 1}}').jobs[0].name == "a"


def test_a_key_that_a_service_already_used_for_something_else_is_passed_over():
    job = '{"name": "a", "owner": {"uid": 7}, "replicas": [{"name": "r", "pods": ["p"]}]}'
    assert read_state(f'{{"jobs": [{job}], "holds": {{}}, "down": []}}').jobs[0].owner is None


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


def test_a_query_may_answer_with_a_job_that_has_lost_its_other_replicas():
    replicas = [{"name": f"r{n}", "pods": [f"p{n}"]} for n in range(3)]
    jobs = [
        {"name": "big", "movable": True, "min_replicas": 2, "replicas": replicas},
        {"name": "far", "replicas": [{"name": "r", "pods": ["q"]}]},
    ]

    async def handler(request):
        shown = jobs
        if request.path == "/query":
            pods = (await request.json())["pods"]
            shown = [
                j | {"replicas": [r for r in j["replicas"] if r["pods"] == pods]} for j in jobs
            ]
        return web.json_response({"jobs": shown, "holds": {}, "down": [], "takes_queries": True})

    async def run():
        async with RawTestServer(handler) as server, aiohttp.ClientSession() as session:
            url = str(server.make_url("")).rstrip("/")
            scheduler = HttpScheduler(session, url, None, read_context)
            await scheduler.state()
            return await scheduler.state_of(["p1"], ["p1-c01"])

    assert asyncio.run(run()).occupants == [("big", {"p1"}, set())]
