"""Editing the inventory while a rollout is live."""

import re

import pytest

from rollout.clock import Clock, utc_now
from rollout.control.operations import lifecycle
from rollout.control.state.holds import record_holds, unhealthy_holds
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.tables import MoveRow
from rollout.files.home import Home
from rollout.model.plan import Plan
from rollout.model.states import HoldPurpose, PodStep

from fleets import job
from sites import ONE_TRAY, states


def edit(site, pod, old, new, *options):
    """Import one pod's row with a change."""
    header, *rows = site.files.inventory.read_text().splitlines()
    row = next(row for row in rows if f",{pod}," in row)
    (site.path / "edit.csv").write_text(f"{header}\n{row.replace(old, new, 1)}\n")
    return site("inventory", "import", site.path / "edit.csv", "--json", *options)


def retire(site, pod):
    return site("inventory", "retire", "--select", f"pod={pod}", "--yes", "--json")


def test_only_the_pods_that_are_in_use_are_protected(make_site):
    site = make_site(7, profile=ONE_TRAY).load()
    plan = Plan.model_validate(site.plan())
    database = Database.open(Home(site.path).database_url)
    with database.write() as session:
        lifecycle.start(session, plan, Clock(), Operator("ada"))
        rollout = RolloutRecord(session, plan.id)
        rollout.step(rollout.pod("pod-01"), PodStep.PREPARING)
        rollout.force_step(rollout.pod("pod-02"), PodStep.CLOSING)
        record_holds(rollout, "pod-03", ["pod-03-c01"], HoldPurpose.RESERVED)
        record_holds(rollout, "pod-05", ["pod-05-c01"], HoldPurpose.UNHEALTHY)
        move = {"job": "a", "replica": "r0", "kind": "rotate", "stop_op": "1", "promised": []}
        session.add(MoveRow(rollout=plan.id, origin=["pod-04"], stopped_at=utc_now(), **move))

    for n, why in enumerate(("is working on", "has closed", "has reserved", "is moving"), start=1):
        pod = f"pod-0{n}"
        for refused in (
            retire(site, pod),
            edit(site, pod, "hall-1", "hall-2"),
            edit(site, pod, f",{pod}-c01,", ",other,", "--retire-unlisted"),
        ):
            assert (refused.code, f"rollout {plan.id} {why}" in refused.err) == (2, True)
        # A wrong address or a new tray may be just what a pod that is not claimed waits for.
        codes = edit(site, pod, "-r1", "-r2").code, site("inventory", "replace", f"{pod}-c01").code
        assert codes == ((2, 2) if n == 1 else (0, 0))

    assert edit(site, "pod-06", "-r1", "-r2").json["skipped"] == {}
    assert edit(site, "pod-07", ",pod-07,", ",pod-99,").json["skipped"] == {"pod-07": plan.id}
    assert retire(site, "pod-05").json["skipped"] == {"pod-05": plan.id}
    with database.read() as session:
        assert unhealthy_holds(session, plan.id) == []


@pytest.mark.slow
def test_a_rollout_carries_on_when_its_pods_are_retired_moved_and_reshaped(make_site):
    site = make_site(8, [job("gang", "pod-07")], profile=ONE_TRAY)
    (site.path / "platforms" / "other.yaml").write_text(ONE_TRAY)
    site.load_both().serve()
    canary = {"pods": ["pod-01", "pod-02", "pod-03"]}
    paused = site.roll_out(waves=[3, "100%"], canary=canary, approve_after=[1])
    rollout_id = paused.json["id"]
    assert list(states(paused).values())[:4] == [*["upgraded"] * 3, "pending"]
    site.do(lambda: site.scheduler.submit(job("on-retired", "pod-01")))

    assert retire(site, "pod-01").json["skipped"] == {}
    assert edit(site, "pod-02", "hall-1", "hall-2").json["skipped"] == {}
    assert retire(site, "pod-04").json["skipped"] == {"pod-04": rollout_id}
    assert edit(site, "pod-05", "hall-1", "hall-2").code == 0
    assert edit(site, "pod-06", "small", "other").code == 0
    site.ok("pod", "retry", "pod-06")
    site.ok("approve", rollout_id)

    done = site.wait(rollout_id)
    assert list(states(done).values()) == [*["upgraded"] * 3, *["skipped"] * 3, *["upgraded"] * 2]
    reasons = [done.json["pods"][f"pod-0{n}"]["reason"] for n in (4, 5, 6)]
    for reason, what in zip(
        reasons, ("left the inventory", "to hall-2", "platform other"), strict=True
    ):
        assert what in reason
    site.assert_clean(site.devices_of("pod-04", "pod-05", "pod-06"), held=[])
    assert site("status", rollout_id, "--pod", "pod-01").code == 0
    assert site.ok("status")["pods"] == 6

    site.ok("report", rollout_id, "--html", site.path / "report.html")
    text = re.sub(r"<[^>]+>", " ", (site.path / "report.html").read_text())
    assert re.search(r" FW_BMC_0 +GB3-2509-02\.0 +GB3-\S+ +5 ", text)

    site.ok("bundle", "ban", site.files.bundle_name)
    assert site.ok("status")["attention"][0]["command"] == f"rollout rollback {rollout_id}"
    undone = site("rollback", rollout_id, "--yes", "--wait", "--json")
    assert [pod for pod, state in states(undone).items() if state == "rolled_back"] == [
        f"pod-0{n}" for n in (2, 3, 7, 8)
    ]
