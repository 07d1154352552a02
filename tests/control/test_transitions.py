"""A rollout's state changes only by its table."""

import re
from pathlib import Path

import pytest

from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.plans.plans import find_plan
from rollout.control.state import transitions
from rollout.control.state.rollout import RolloutRecord
from rollout.control.state.transitions import Stage, stage_of
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.states import PauseCause, RolloutState


@pytest.fixture
def rollout(make_site):
    site = make_site(1).load()
    plan_id = site.plan()["id"]
    with Database.open(Home(site.path).database_url).write() as session:
        lifecycle.start(session, find_plan(session, plan_id), Clock(), Operator("ada"))
        yield RolloutRecord(session, plan_id)


def test_an_abort_outlasts_a_pause_and_cannot_end_as_complete(rollout):
    transitions.abort(rollout, "a bad bundle", "ada", then_roll_back=False)
    transitions.pause(rollout, PauseCause.HALT, "a leak")
    transitions.resume(rollout)
    assert stage_of(rollout.row) is Stage.ABORTING
    with pytest.raises(RuntimeError, match="from ABORTING to COMPLETE"):
        transitions.end(rollout, RolloutState.COMPLETE)


def test_only_a_rollback_changes_a_rollout_that_has_ended(rollout):
    transitions.end(rollout, RolloutState.COMPLETE)
    with pytest.raises(RuntimeError, match="from COMPLETE to RUNNING"):
        transitions.resume(rollout)
    transitions.hand_over(rollout, "its-rollback")
    assert rollout.row.state is RolloutState.ROLLED_BACK


def test_no_other_module_writes_the_state():
    root = Path(__file__).parents[2]
    columns = "state|pause_cause|settled|aborting|rolling_back|has_failed|is_blind"
    assignment = re.compile(
        rf"(?m)^\s*(?:[\w.]+(?:, | = ))*[\w.]*row\.(?:{columns})(?:, [\w.]+)* \|?= "
    )
    sources = [*(root / "rollout").rglob("*.py"), *(root / "workflows").rglob("*.py")]
    writers = [path.name for path in sources if assignment.search(path.read_text())]
    assert writers == ["transitions.py"]
