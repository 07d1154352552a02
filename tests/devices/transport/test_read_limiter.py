import asyncio

from rollout.devices.transport.read_limiter import Turnstile, is_urgent


def test_a_pod_that_is_out_overtakes_a_queue_of_other_reads():
    order = []

    async def read(turnstile, urgent):
        is_urgent.set(urgent)
        await turnstile.go_through()
        order.append(urgent)

    async def crowd():
        turnstile = Turnstile()
        await asyncio.gather(*(read(turnstile, urgent) for urgent in [False] * 100 + [True] * 200))

    asyncio.run(crowd())
    assert order[-50:] == [False] * 50
