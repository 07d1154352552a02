"""Callers share a slow read, but never its failure, and its age is told truly."""

import asyncio
import threading
from itertools import count
from types import SimpleNamespace

import pytest

from rollout.service import shared_reads
from rollout.service.shared_reads import SharedReads


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(shared_reads, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("takes", "kept"), [(0.25, 1), (3, 5)])
def test_a_result_is_kept_briefly_and_its_age_counts_from_the_start_of_the_read(clock, takes, kept):
    reads, numbers = SharedReads(), count()

    def read():
        clock.now += takes
        return next(numbers)

    def get(key="a"):
        found = asyncio.run(reads.get(key, read))
        return found.value, found.seconds_old

    assert get() == (0, takes)
    clock.now += kept - 0.125
    assert get() == (0, takes + kept - 0.125)
    clock.now += 0.125
    assert get() == (1, takes)
    assert get("b") == (2, takes)


def test_callers_share_a_read_and_one_that_gives_up_spoils_nothing():
    reads, may_end, numbers = SharedReads(), threading.Event(), count()

    def read():
        may_end.wait()
        return next(numbers)

    async def many():
        first, *others = [asyncio.create_task(reads.get("a", read)) for _ in range(20)]
        await asyncio.sleep(0)  # each has now asked
        first.cancel()
        may_end.set()
        return {each.value for each in await asyncio.gather(*others)}

    assert asyncio.run(many()) == {0}


def test_a_failure_is_not_kept(clock):
    reads = SharedReads()
    with pytest.raises(ZeroDivisionError):
        asyncio.run(reads.get("a", lambda: 1 / 0))
    assert asyncio.run(reads.get("a", lambda: "well")).value == "well"
