"""Cron expressions mean what they do in a crontab, when a real Temporal server reads them."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import Client

from clusters.temporal import Temporal
from rollout.clock import utc_now
from rollout.db.tables import ScheduleRow
from rollout.model import cron
from rollout.model.errors import Invalid
from workflows import schedules

NEW_YORK = "America/New_York"
YEAR = utc_now().year + 1


@pytest.fixture(scope="module")
def runs():
    """Return the local times at which a schedule would begin runs next year."""

    async def runs(expression, zone):
        client = await Client.connect(server.address)
        await schedules.create(
            client, ScheduleRow(name="s", cron=expression, timezone=zone, window=60)
        )
        request = ListScheduleMatchingTimesRequest(
            namespace="default", schedule_id="rollout-canary-s"
        )
        first = datetime(YEAR, 1, 1, tzinfo=ZoneInfo(zone))
        request.start_time.FromDatetime(first - timedelta(seconds=1))
        request.end_time.FromDatetime(first.replace(year=YEAR + 1) - timedelta(seconds=1))
        reply = await client.workflow_service.list_schedule_matching_times(request)
        times = (each.ToDatetime(UTC).astimezone(ZoneInfo(zone)) for each in reply.start_time)
        return [time for time in times if not cron.is_repeat(expression, zone, time)]

    with Temporal() as server:
        yield lambda expression, zone="UTC": asyncio.run(runs(expression, zone))


def days(wanted=lambda day: True):
    every = (datetime(YEAR, 1, 1, tzinfo=UTC).date() + timedelta(n) for n in range(366))
    return [day for day in every if day.year == YEAR and wanted(day)]


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("0 9 1 * mon", lambda day: day.day == 1 or day.weekday() == 0),
        ("0 9 31 2 7", lambda day: day.month == 2 and day.weekday() == 6),
        ("0 9 */2 * MON", lambda day: day.day % 2 and day.weekday() == 0),
        ("0 9 */100,1-7 * mon # the first", lambda day: day.day <= 7 and day.weekday() == 0),
        (f"0 9 1 * * {YEAR}", lambda day: day.day == 1),
        ("CRON_TZ=UTC @monthly", lambda day: day.day == 1),
    ],
)
def test_either_day_field_may_match_unless_one_begins_with_a_star(runs, expression, wanted):
    assert [time.date() for time in runs(expression)] == days(wanted)


@pytest.mark.parametrize(
    ("expression", "zone", "times"),
    [
        ("30 1 * * *", NEW_YORK, {"01:30"}),
        ("30 2 * * *", NEW_YORK, {"02:30", "03:00"}),
        ("0 2 * * *", "Europe/Berlin", {"02:00", "03:00"}),
        ("30 1 * * *", "Europe/London", {"01:30", "02:00"}),
        ("30 2 * * *", "Australia/Sydney", {"02:30", "03:00"}),
        ("@daily", "America/Havana", {"00:00", "01:00"}),
    ],
)
def test_a_fixed_time_runs_once_on_the_day_the_clocks_change(runs, expression, zone, times):
    found = runs(expression, zone)
    assert [time.date() for time in found] == days()
    assert {f"{time:%H:%M}" for time in found} == times


def test_a_wildcard_runs_through_the_repeated_hour():
    again = datetime(2027, 11, 7, 6, 30, tzinfo=UTC)
    assert cron.is_repeat("30 1 7 11 *", NEW_YORK, again)
    for other in ("30 * * * *", "*/30 1 * * *", "0 9 * * *", "@every 1h", "0 0 9 * * *"):
        assert not cron.is_repeat(other, NEW_YORK, again)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 0 9 * * *", "six fields could begin with the second"),
        ("0 9 * * mon#1", "can't choose a week of the month"),
        ("TZ=Asia/Tokyo 0 9 * * *", "pass --timezone Asia/Tokyo"),
        ("@reboot", "five fields"),
        ("0 2 L * *", "five fields"),
        ("0 2/0 * * *", "five fields"),
        ("0 0 31 2 *", "never comes"),
    ],
)
def test_what_is_unclear_is_refused(runs, expression, message):
    with pytest.raises(Invalid, match=message):
        runs(expression, NEW_YORK)
