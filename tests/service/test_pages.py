"""The live pages' use cases. tests/http/test_page.py looks at the pages in a browser."""

import re

import pytest

import rollout
from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.errors import Forbidden, NotFound
from rollout.model.plan import Plan
from rollout.model.states import RolloutState
from rollout.queries.overview import read_overview
from rollout.service import shared_reads
from rollout.service.roles import Principal, Role

from sites import ONE_TRAY


@pytest.fixture
def site(make_site):
    return make_site(4, profile=ONE_TRAY, fabrics=2).load_both()


def writing(site):
    return Database.open(Home(site.path).database_url).write()


def begin(site, select):
    plan = Plan.model_validate(site.plan("--select", select))
    with writing(site) as session:
        lifecycle.start(session, plan, Clock(), Operator("ada"))
    return plan.id


def page(site, rollout_id, name="ada", *fabrics):
    with rollout.connect(site.path, Principal(name, Role.VIEWER, fabrics)) as opened:
        return opened.pages.rollout(rollout_id)


def test_a_shared_view_keeps_its_age_and_each_viewers_own_name_and_limits(site, monkeypatch):
    monkeypatch.setattr(shared_reads, "_KEPT_PER_READ", 1e9)
    monkeypatch.setattr(shared_reads, "_LONGEST_KEPT", 1e9)
    rollout_id = begin(site, "fabric=hall-1")
    first = page(site, rollout_id, "grace")
    site.ok("pause", rollout_id, "--reason", "after the read")
    second = page(site, rollout_id, "<b>eve", "hall-1")

    assert "after the read" not in second
    ages = [float(re.search(r'data-age="(.*?)"', each)[1]) for each in (first, second)]
    assert 0 < ages[0] < ages[1]
    assert "&lt;b&gt;eve" in second
    assert "grace" not in second
    with pytest.raises(Forbidden):
        page(site, rollout_id, "mallory", "hall-2")


def test_a_plan_has_no_page_and_a_broken_site_file_hides_none(site):
    with pytest.raises(NotFound, match="only a plan"):
        page(site, site.plan()["id"])
    rollout_id = begin(site, "pod=pod-01")
    site.configure(temporal={"no such setting": 1})
    assert "Needs a person: stalled" in page(site, rollout_id)


@pytest.mark.usefixtures("each_database")
def test_a_rollback_is_listed_as_part_of_its_rollout(site):
    first, other, rollback = (begin(site, f"pod=pod-0{n}") for n in (1, 2, 3))

    def end(rollout_id, state):
        with writing(site) as session:
            record = RolloutRecord(session, rollout_id)
            record.row.state, record.row.ended_at = state, record.now
            record.row.undoes = first if rollout_id == rollback else None

    end(first, RolloutState.ABORTED)
    end(other, RolloutState.COMPLETE)
    end(rollback, RolloutState.ROLLED_BACK)
    with writing(site) as session:
        ended = [(each.summary.id, each.summary.state) for each in read_overview(session).ended]
    assert ended == [(first, "rolled_back"), (other, "complete")]
