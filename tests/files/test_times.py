from datetime import UTC, datetime

import pytest

from rollout.files.times import parse_time
from rollout.model.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-14T15:30:00Z",
        "2026-03-14 16:30+01:00",
        "2026/03/14 15:30",
        "3/14/2026 3:30 PM",
        "14/03/2026 15:30",
        "14.03.2026 15:30",
        "14 Mar 2026 15:30 UTC",
        "Sat, 14 Mar 2026 17:30:00 GMT+0200",
        "Sat Mar 14 15:30:00 2026",
        "2026-03-14T15:30:00.000Z",
        "1773502200",
        "1773502200000",
    ],
)
def test_spellings_of_one_time(text):
    assert parse_time(text) == datetime(2026, 3, 14, 15, 30, tzinfo=UTC)


def test_with_dots_the_day_comes_first():
    assert parse_time("01.02.2026").month == parse_time("14:30 01.02.2026").month == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2026 10:00", "the day or the month first"),
        ("Fri 01/02/2026 10:00", "the day or the month first"),
        ("01 02 2026", "the day or the month first"),
        ("2026-12-25 14.30", "not a date"),
        ("14/03/26", "which number is the year"),
        ("2026-03-14 15:30 CST", "more than one meaning"),
        ("March 2026", "not a date"),
        ("15:30", "not a date"),
        ("46095.6", "not a date"),
    ],
)
def test_what_could_be_two_times_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_time(text)
