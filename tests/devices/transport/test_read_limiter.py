import asyncio

from rollout.devices.transport.read_limiter import ReadLimiter, is_urgent


def test_a_pod_that_is_out_overtakes_a_queue_of_other_reads():
    order = []

    async def read(read_limiter, urgent):
        is_urgent.set(urgent)
        await read_limiter.acquire()
        order.append(urgent)

    async def crowd():
        read_limiter = ReadLimiter()
        await asyncio.gather(
            *(read(read_limiter, urgent) for urgent in [False] * 100 + [True] * 200)
        )

    asyncio.run(crowd())
    assert order[-50:] == [False] * 50
