"""A switch's procedure when a halt, a take-over or a lost request comes between two steps."""

import asyncio
import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollout.clock import Clock
from rollout.devices.errors import HaltedError, NoAnswerError
from rollout.devices.upgrade.switch_procedures import SwitchProcedure
from rollout.devices.upgrade.switch_upgrade import SwitchContext
from rollout.model.ethernet import (
    PodsOfLeaves,
    Switch,
    SwitchDeadlines,
    SwitchProgress,
    SwitchReading,
    SwitchTimes,
    SwitchWork,
)

BEFORE = SwitchReading(version="1", drained=False, gbps=800, links_up=4, sessions_up=4)
IMPAIRED = ("plane 2 is impaired", True)


@dataclass(frozen=True)
class InstantClock(Clock):
    slept: list = field(default_factory=list)

    def now(self):
        return 1e6 + sum(self.slept)

    async def sleep(self, span):
        self.slept.append(span)


@dataclass
class Driver:
    version: str = "1"
    drained: bool = False
    never_empties: bool = False
    lost_reads: float = 0
    on_lost_restart: object = None  # if set, the first restart is lost and this is called
    sent: list = field(default_factory=list)

    async def read(self):
        if self.lost_reads:
            self.lost_reads -= 1
            raise NoAnswerError("no answer")
        gbps = 800 * (self.never_empties or not self.drained)
        return BEFORE.model_copy(
            update={"version": self.version, "drained": self.drained, "gbps": gbps}
        )

    async def arm(self, image, lease):
        pass

    async def drain(self, lease):
        await lease()
        self.sent.append("drain")
        self.drained = True

    async def undrain(self, lease):
        await lease()
        self.sent.append("undrain")
        self.drained = False

    async def restart(self, image, lease):
        await lease()
        self.sent.append("restart")
        if meanwhile := self.on_lost_restart:
            self.on_lost_restart = None
            meanwhile()
            raise NoAnswerError("no answer")
        self.version, self.lost_reads = "2", 0


@dataclass
class Guard:
    halts_at: str | None = None
    during_halt: object = None
    refusal: tuple | None = None
    result: tuple = ()
    uninterrupted = nullcontext

    async def record(self, *details, **more):
        pass

    async def journal(self, work, action):
        if action == self.halts_at:
            raise HaltedError
        return math.inf

    async def await_end_of_halt(self):
        self.halts_at = None
        self.during_halt()

    async def conclude(self, work, step, reason=None, cause=None):
        self.result = (step, reason)

    async def hand_back(self, work, reason, is_impaired):
        self.result = ("handed back", reason)

    async def why_not_this_plane(self):
        return self.refusal

    async def pods(self):
        return PodsOfLeaves(None, True, True, False, 0.0)

    async def is_outage(self):
        return False


@pytest.fixture
def upgrade(monkeypatch):
    def run(driver, guard, plane="1", has_failed=False, **progress):
        monkeypatch.setattr("rollout.devices.upgrade.switch_upgrade.driver_for", lambda *_: driver)
        settings = SimpleNamespace(idle_gbps=1, times=SwitchTimes(), deadlines=SwitchDeadlines())
        access = SimpleNamespace(site=SimpleNamespace(ethernet=settings, image_url=""))
        store = SimpleNamespace(path_of=lambda image: Path("image"))
        work = SwitchWork(
            switch=Switch("s", "hall", "net", "eos", None, plane, () if plane else ("p0",)),
            image=SimpleNamespace(expect={"os": ["2"]}, sha256=""),
            progress=SwitchProgress(**progress),
            pins={},
            is_staged=True,
            drain_is_ours=driver.drained,
            has_failed=has_failed,
            epoch=1,
        )
        context = SwitchContext(access, store, InstantClock(), guard, asyncio.Semaphore())
        procedure = SwitchProcedure(context, [work])
        asyncio.run(procedure.upgrade_plane() if plane else procedure.upgrade_leaves())
        return guard.result

    return run


def test_a_lost_restart_is_sent_again(upgrade):
    driver = Driver(on_lost_restart=lambda: None)
    assert upgrade(driver, Guard()) == ("upgraded", None)
    assert driver.sent == ["drain", "restart", "restart", "undrain"]


@pytest.mark.parametrize("in_a_halt", [False, True])
def test_it_is_not_sent_again_to_a_spine_whose_drain_has_been_lifted(upgrade, in_a_halt):
    def lift():
        driver.drained = False

    def halt():
        guard.halts_at = "restart"

    driver, guard = Driver(on_lost_restart=halt if in_a_halt else lift), Guard(during_halt=lift)
    assert upgrade(driver, guard) == ("quarantined", "someone has lifted our drain")
    assert driver.sent == ["drain", "restart"]


@pytest.mark.parametrize(("lost_reads", "sent"), [(1, []), (math.inf, ["restart"])])
def test_after_a_take_over_only_a_long_silence_repeats_a_restart(upgrade, lost_reads, sent):
    driver = Driver(version="2", lost_reads=lost_reads)
    stored = {"before": BEFORE, "activations": 1, "activated_at": 0.0}
    assert upgrade(driver, Guard(), plane=None, **stored) == ("upgraded", None)
    assert driver.sent == sent


def test_a_verified_leaf_is_never_restarted(upgrade):
    driver = Driver(version="2", lost_reads=math.inf)
    stored = {"before": BEFORE, "activations": 1, "activated_at": 0.0, "verified": True}
    assert upgrade(driver, Guard(), plane=None, **stored)[0] == "quarantined"
    assert driver.sent == []


@pytest.mark.parametrize("has_failed", [False, True])
@pytest.mark.parametrize(("action", "sent"), [("drain", []), ("restart", ["drain", "undrain"])])
def test_a_plane_that_fails_during_a_halt_keeps_this_one_in_service(
    upgrade, has_failed, action, sent
):
    driver, guard = Driver(), Guard(action, lambda: setattr(guard, "refusal", IMPAIRED))
    assert IMPAIRED[0] in upgrade(driver, guard, has_failed=has_failed)[1]
    assert driver.sent == sent


def test_a_failed_spine_that_is_in_service_again_is_undrained_if_it_never_empties(upgrade):
    driver = Driver(never_empties=True)
    assert "The drain was lifted" in upgrade(driver, Guard(), has_failed=True)[1]
    assert driver.sent == ["drain", "undrain"]


@pytest.mark.parametrize(
    ("stored", "result"),
    [
        ({}, "upgraded"),
        ({"drain_sent": True, "is_out_already": True}, "upgraded"),
        ({"drain_sent": True}, "handed back"),
    ],
)
def test_only_a_drain_from_before_this_upgrade_excuses_the_rule_of_one_plane(
    upgrade, stored, result
):
    guard = Guard(refusal=IMPAIRED)
    assert upgrade(Driver(drained=True), guard, has_failed=True, **stored)[0] == result
