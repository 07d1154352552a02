"""Windows, the power ramp, upload bandwidth and the deadline."""

from datetime import UTC, datetime
from itertools import pairwise

import pytest
from pydantic import ValidationError

from rollout.model.windows import Window, next_start
from rollout.planning.plan import make_plan

from fleets import job, pods, policy, request
from playing import FRIDAY_NOON, play

HOUR = 3600


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def window(opens, closes, **settings):
    return Window.model_validate({"from": opens, "to": closes} | settings)


@pytest.mark.parametrize(
    ("opens", "closes", "now", "hours", "start"),
    [
        # New York's clocks go forward on 14 March 2027, and back on 7 November.
        ("09:00", "17:00", "2027-03-13 00:00", 1, "2027-03-13 14:00"),
        ("09:00", "17:00", "2027-03-14 00:00", 1, "2027-03-14 13:00"),
        ("09:00", "17:00", "2027-03-13 21:30", 1, "2027-03-14 13:00"),
        ("00:00", "04:00", "2027-03-14 00:00", 3.5, "2027-03-15 04:00"),
        ("00:00", "04:00", "2027-11-06 00:00", 4.5, "2027-11-07 04:00"),
        ("02:30", "06:00", "2027-03-14 00:00", 1, "2027-03-14 07:00"),
        ("22:00", "02:30", "2027-03-14 06:00", 1, "2027-03-14 06:00"),
        ("22:00", "02:30", "2027-03-14 06:01", 1, "2027-03-15 02:00"),
        ("00:00", "24:00", "2027-03-13 23:00", 100, "2027-03-13 23:00"),
    ],
)
def test_windows_follow_the_local_clock(opens, closes, now, hours, start):
    windows = [window(opens, closes, timezone="America/New_York")]
    assert next_start(windows, utc(now), hours * HOUR) == utc(start)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"timezone": "America/New York"}, "Did you mean 'America/New_York'"),
        ({"timezone": "../etc"}, "is not a time zone"),
        ({"days": ["mon", "t"]}, "is not a day"),
        ({"to": "5pm"}, "is not a time of day"),
        ({"to": "09:00"}, "ends as it begins"),
        ({"form": "09:00"}, "Did you mean 'from'"),
    ],
)
def test_a_bad_window_names_its_fix(settings, message):
    with pytest.raises(ValidationError, match=message):
        window("09:00", "17:00", **settings)


def test_no_pod_starts_that_would_overrun_its_window():
    jobs = [job("big", "p0 p1", "p2 p3", "p4 p5", min_replicas=2)]
    run = play(pods(8), jobs, windows=[{"days": ["Monday", "tue"], "from": "09:00", "to": "10:15"}])
    assert run.outcome == "complete"
    for each in (
        run.happened("pod_out") + run.happened("pod_back") + run.happened("replica_running")
    ):
        when = datetime.fromtimestamp(FRIDAY_NOON + each["t"], UTC)
        assert (when.weekday() < 2, "09:00" <= f"{when:%H:%M}" <= "10:15") == (True, True)
    assert run.now > 3.5 * 24 * HOUR, "it all fitted in on Monday"


def test_a_window_that_is_too_short_blocks_and_says_so():
    run = play(pods(2), [], windows=[{"from": "09:00", "to": "09:10"}], waves=["100%"])
    assert (run.happened("pod_out"), "Lengthen `windows`" in run.blocked["p0"]) == ([], True)


def test_idle_pods_go_out_at_the_pace_of_each_fabrics_power_ramp():
    limits = {"pods_out": "100%", "pods_staging": "100%", "power_mw_per_minute": 0.3}
    fleet = pods(6) | pods(6, "q", "f2")
    run = play(fleet, [], waves=["100%"], limits=limits, training={"spare_reserve": 0})
    times = [each["t"] for each in run.happened("pod_out")]
    assert [round(t - times[0]) for t in times] == [0] * 4 + [60] * 4 + [120] * 4


def test_a_replica_over_the_ramp_goes_alone_and_the_plan_warns():
    jobs = [job("a", "p4 p5"), job("b", "p6 p7")]
    settings = {"waves": ["100%"], "limits": {"pods_out": "100%", "power_mw_per_minute": 0.09}}
    run = play(pods(8), jobs, **settings, training={"spare_reserve": 0})
    power_changes = sorted(
        e["t"] for e in run.happened("replica_stop") + run.happened("replica_start")
    )
    assert min(later - earlier for earlier, later in pairwise(power_changes)) == pytest.approx(
        180, abs=1
    )
    plan, _ = make_plan("id", request(pods(8), jobs, policy(**settings)))
    assert "0.27 MW at once" in plan.warnings[0]


def test_staging_and_arming_keep_to_the_upload_bandwidth():
    limits = {"pods_out": "100%", "pods_staging": "100%", "upload_gbps": 0.1}
    run = play(pods(10), [], image_size=10**8, waves=["100%"], limits=limits)
    each_pod = 45 * 10**8 * 8 / 10**8
    admitted = [e["t"] for e in run.events if e["event"] in ("pod_preparing", "pod_out")]
    assert all(t >= number * each_pod - 61 for number, t in enumerate(admitted))
    assert len(admitted) == 20


def forecast_with(deadline, allow_pause=True):
    jobs = [job(f"gang{n}", f"p{n}") for n in range(2, 12)]
    limits = {"pods_out": "50%", "pods_staging": "100%"}
    settings = {"training": {"allow_pause": allow_pause}, "limits": limits, "waves": [1, "100%"]}
    plan, _ = make_plan("id", request(pods(12), jobs, policy(deadline=deadline, **settings)))
    return plan


def test_a_deadline_buys_only_as_many_dearer_moves_as_it_needs():
    free, loose, tight, tighter = map(forecast_with, (None, "24h", "4h", "3h"))
    assert (free.forecast.moves, loose.forecast) == ({"swap": 10}, free.forecast)
    assert free.forecast.hours_p90 > 4 >= tight.forecast.hours_p90
    assert tighter.forecast.hours_p90 <= 3
    costs = [plan.forecast.lost_gpu_hours for plan in (free, tight, tighter)]
    assert costs == sorted(set(costs))
    assert tight.forecast.moves["swap"] > 0 < tight.forecast.moves["pause"]


def test_a_deadline_never_pauses_a_job_without_leave():
    plan = forecast_with("3h", allow_pause=False)
    assert plan.forecast.moves == {"swap": 10}
    assert "No choice of moves meets the deadline of 3h" in plan.warnings[-1]
