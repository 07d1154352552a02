"""A few seeds of the fault harness."""

import pytest

from benchmarks.faults import play


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.usefixtures("postgres")
@pytest.mark.parametrize("seed", [2, 9, 11])
def test_nothing_is_lost_whatever_dies(seed):
    run = play(seed, workers=2)
    assert (run.problems, bool(run.story)) == ([], True), run.story
