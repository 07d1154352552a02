"""Test when a pod's silent devices lead to a look at the network."""

import asyncio
import time
from contextlib import contextmanager
from types import SimpleNamespace

from rollout.clock import Clock
from rollout.devices.upgrade.silence import SilenceWatch


def upgrade(name, heard_at, silent_since):
    return SimpleNamespace(
        device=SimpleNamespace(name=name),
        redfish=SimpleNamespace(heard_at=heard_at, silent_since=silent_since),
        progress=SimpleNamespace(error=None, touched=True),
    )


def test_an_outage_is_noticed_though_a_finished_device_answered_just_after_it_began():
    began = time.time() - 1

    async def first_fault():
        found = asyncio.get_running_loop().create_future()

        @contextmanager
        def site_fault(reason, since):
            found.set_result((reason, since))
            yield

        async def controls():
            return [], [SimpleNamespace(name="elsewhere")]

        async def answers(device):
            return False

        guard = SimpleNamespace(site_fault=site_fault, controls=controls)
        context = SimpleNamespace(
            clock=Clock(300), guard=guard, access=SimpleNamespace(answers=answers)
        )
        upgrades = [upgrade("waiting", began - 1, began), upgrade("finished", began + 0.01, None)]
        watching = asyncio.create_task(SilenceWatch(context, upgrades).run())
        try:
            return await asyncio.wait_for(found, 60)
        finally:
            watching.cancel()

    reason, since = asyncio.run(first_fault())
    assert ("BMC network" in reason, since) == (True, began)
