"""Profiles from before discovery, which name every URI. `released/` holds two as they were."""

import json
import shutil
from pathlib import Path
from unittest import mock

from sqlalchemy import update

from rollout.db.database import Database
from rollout.db.tables import DeviceRow, PlatformRow
from rollout.files.home import Home
from workflows.activities import pod_phases

from driving import drive_each_pod

RELEASED = Path(__file__).with_name("released")


def test_a_sites_copy_of_a_released_profile_still_works(make_site):
    site = make_site(1)
    shutil.copy(RELEASED / "gb200-nvl72.yaml", site.path / "platforms")
    assert site.load_both().plan()["blocked"] == []
    assert drive_each_pod(site, stage_while_running=True)["pod-01"]["state"] == "upgraded"
    assert (site.record["off_target"], site.record["violations"]) == ([], [])


def test_each_phase_can_take_over_from_a_release_that_stored_no_discovery(make_site):
    site = make_site(1).load()
    stored = json.loads((RELEASED / "clemente-0002.json").read_text())
    stored |= {"name": "small", "compute_trays": 9, "gpus_per_tray": 8, "switch_trays": 2}
    database, run = Database.open(Home(site.path).database_url), pod_phases._PhaseWork.run

    def as_that_release_left_it(work):
        with database.write() as session:
            session.execute(update(PlatformRow).filter_by(name="small").values(profile=stored))
            session.execute(update(DeviceRow).values(discovery=None))
        return run(work)

    with mock.patch.object(pod_phases._PhaseWork, "run", as_that_release_left_it):
        assert drive_each_pod(site, stage_while_running=True)["pod-01"]["state"] == "upgraded"
    assert (site.record["off_target"], site.record["violations"]) == ([], [])
