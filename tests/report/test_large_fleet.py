"""The views of 1,572 pods, in the middle of a rollout with many kinds of trouble."""

import io
from datetime import UTC, datetime

import pytest
from rich.console import Console

from rollout.model.report_data import Repair, ReportData, RolloutHistory
from rollout.model.states import POD_STATES
from rollout.model.status import PodStatus, Status
from rollout.planning.plan import make_plan
from rollout.report.html.page import render
from rollout.report.status import status_view, steady_lines, watch_view

from fleets import job, pods, policy, request

NOW = datetime(2026, 12, 25, tzinfo=UTC)
FABRICS = {f"f{n}": pods(262, f"f{n}-", f"f{n}") for n in range(6)}


@pytest.fixture(scope="module")
def plan():
    fleet = {name: pod for some in FABRICS.values() for name, pod in some.items()}
    jobs = [job(f"job-{n}", f"f0-{n}") for n in range(50)]
    return make_plan("big", request(fleet, jobs, policy()))[0]


@pytest.fixture(scope="module")
def status(plan):
    in_order = [(name, n) for n, wave in enumerate(plan.waves, start=1) for name in wave.pods]
    each = {
        name: PodStatus(
            state=(state := POD_STATES[n % 9]),
            wave=wave,
            phase="flash" if state == "upgrading" else None,
            reason=f"a reason of the {n % 40}th kind, " * 5,
            minutes=15 + n % 20,
            is_timed=state == "upgraded",
            minutes_since_check=None,
            failed_devices={f"{name}-c01": f"error {n}"} if state == "degraded" else {},
            earlier_faults={},
            phases=[],
        )
        for n, (name, wave) in enumerate(in_order)
    }
    nothing = dict.fromkeys(["ended_at", "canary"]) | {"gates": [], "probes": []}
    return Status(
        **nothing,
        **{"id": "big", "bundle": "next", "purpose": "upgrade", "speed": 1, "wave": 4, "waves": 4},
        **{"state": "paused", "pause_cause": "budget", "reason": "too slow. " * 30},
        next=["rollout resume big --reason WHY", "rollout rollback big", "rollout abort big"],
        **{"settled": False, "aborting": False, "started_at": NOW, "started_by": "ops"},
        **{"hours": 3, "hours_left": 2, "pod_p90_minutes": 32, "budget_minutes": 30},
        **{"lost_gpu_hours": 9000, "forecast_lost_gpu_hours": 20_000, "replicas_down": ["a/r0"]},
        pods=each,
    )


def drawn(view, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(view)
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize(("width", "height"), [(80, 24), (132, 30)])
def test_the_watch_view_fits_one_screen_and_keeps_what_matters(status, width, height):
    assert len(drawn(status_view(status), width, height)) > height
    lines = drawn(watch_view(status), width, height)
    assert len(lines) < height
    assert max(map(len, lines)) <= width
    labels = {line[:11].strip() for line in lines}
    assert {"Reason", "Time", "Phases", "Pod P90", "Cost", "Wave 4", "Waiting", "Next"} <= labels
    assert "rollout resume big --reason WHY" in "".join(lines)


def test_the_clock_alone_changes_nothing_in_a_pipe(status):
    later = status.model_copy(update={"hours": 4, "hours_left": 1, "lost_gpu_hours": 9500})
    assert steady_lines(later) == steady_lines(status)
    assert steady_lines(status.model_copy(update={"wave": 3})) != steady_lines(status)


@pytest.mark.parametrize("width", [1200, 390])
def test_the_report_stays_small_and_readable(plan, status, browse, tmp_path, width):
    repairs = [
        Repair(pod=name, device=device, reason=why, is_held=True, handed_off=None)
        for name, pod in status.pods.items()
        for device, why in pod.failed_devices.items()
    ]
    events = [event | {"undoing": False} for event in plan.draw.events]
    history = RolloutHistory(
        status=status, attempt=status, events=events, end=events[-1]["t"], repairs=repairs
    )
    made = {"planned_at": NOW, "planned_by": "ops", "made_at": NOW}
    fabrics = {name: list(some) for name, some in FABRICS.items()}
    path = tmp_path / "report.html"
    path.write_text(render(ReportData(plan=plan, fabrics=fabrics, history=history, **made)))
    assert path.stat().st_size < 1_500_000

    with browse(path, width) as page:
        assert page.locator(".pods i").count() == 1572
        assert page.locator("#timeline rect:is(.out, .lost)").count() == 1572
        assert page.locator("#timeline text", has_text="15 other jobs").count() == 1
        assert page.locator("#repairs td code").count() == len(repairs) > 100
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.documentElement.scrollHeight") < 6_000_000 / width
