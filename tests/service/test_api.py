"""The rules that hold for every caller, and not only for the command line."""

import asyncio
from datetime import datetime

import pytest

import rollout
from rollout import ConfirmationRequired, Conflict, Forbidden, Principal, Role
from rollout.service.resource import use_case
from rollout.service.roles import LEAST_ROLE


def use_cases(site):
    for name, value in vars(rollout.Site).items():
        if isinstance(value, property):
            resource = getattr(site, name)
            for call in dir(resource):
                if isinstance(getattr(type(resource), call, None), use_case):
                    yield f"{name}.{call}", getattr(resource, call)


def test_every_exported_name_exists():
    assert all(getattr(rollout, name).__name__ == name for name in rollout.__all__)


@pytest.mark.parametrize("role", [Role.VIEWER, Role.OPERATOR, Role.APPROVER])
def test_a_call_above_the_callers_role_is_refused_before_anything_is_opened(tmp_path, role):
    with rollout.connect(tmp_path / "home", Principal("ada", role)) as site:
        calls = dict(use_cases(site))
        assert calls.keys() == {a for a in LEAST_ROLE if "(" not in a} - {"files.upload"}
        for action in (action for action in calls if LEAST_ROLE[action] > role):
            with pytest.raises(Forbidden, match=action):
                calls[action]()
    assert not (tmp_path / "home").exists()


def test_only_an_admin_makes_workers_run_a_command_or_trust_a_new_key(tmp_path):
    policy = rollout.Policy.model_validate(
        {"canary": {"probes": [{"name": "loss", "command": ["true"]}]}}
    )
    with rollout.connect(tmp_path, Principal("ada", Role.APPROVER)) as site:
        with pytest.raises(Forbidden):
            site.plans.create(rollout.PlanSpec(bundle="any", policy=policy))
        with pytest.raises(Forbidden):
            site.schedules.create("nightly", cron="0 2 * * *", policy=policy)
        with pytest.raises(Forbidden):
            site.inventory.scan(repin=True)


def test_errors_have_types(make_site):
    emulated = make_site(1).load()
    plan_id = emulated.plan()["id"]
    with rollout.connect(emulated.path) as site:
        site.bundles.ban(emulated.files.bundle_name)
        for error, call in [
            (rollout.NotFound, lambda: site.rollouts.status("no-such")),
            (rollout.NotFound, lambda: site.bundles.get("no-such")),
            (rollout.NotFound, lambda: site.pods.skip("no-such")),
            (rollout.Invalid, lambda: site.inventory.list(select=["colour=red"])),
            (rollout.Invalid, lambda: site.bundles.add(emulated.path / "missing.yaml")),
            (rollout.Invalid, lambda: site.inventory.as_of(datetime(2026, 1, 1))),  # noqa: DTZ001
            (Conflict, lambda: site.rollouts.start(plan_id)),
        ]:
            with pytest.raises(error):
                call()
        site.bundles.lift_ban(emulated.files.bundle_name)
        with pytest.raises(rollout.Unavailable, match="rollout serve"):
            site.rollouts.start(plan_id)
        assert site.rollouts.list() == []


def test_a_start_is_refused_over_budget_or_with_a_damaged_image(make_site):
    emulated = make_site(1).load().serve()
    plan_id = emulated.plan(budget={"p90": "1m"})["id"]

    async def start(**options):
        async with rollout.connect(emulated.path) as site:
            await site.rollouts.start(plan_id, **options)

    with pytest.raises(Conflict, match="over its budget"):
        asyncio.run(start())
    with pytest.raises(ConfirmationRequired) as asked:
        asyncio.run(start(allow_over_budget=True, ask_first=True))
    assert asked.value.evidence.id == plan_id
    next((emulated.path / "images").iterdir()).write_bytes(b"damaged")
    with pytest.raises(rollout.Invalid, match="has changed in the store"):
        asyncio.run(start(allow_over_budget=True))
    assert emulated.ok("list")["rollouts"] == []


def test_a_repeated_override_cannot_set_a_later_gate_aside(make_site):
    faults = dict.fromkeys(["pod-01-c01", "pod-02-c01"], "write_protected")
    emulated = make_site(3, platform="hgx-h100", faults=faults)
    rollout_id = emulated.load().serve().start(waves=[1, 2, "100%"])
    operator = Principal("ada", Role.OPERATOR)
    with rollout.connect(emulated.path) as site, rollout.connect(emulated.path, operator) as hers:
        seen = site.rollouts.wait(rollout_id).revision
        for half_an_answer in ({}, {"override_gate": True}, {"if_revision": seen}):
            with pytest.raises(ConfirmationRequired, match="untested") as asked:
                site.rollouts.resume(rollout_id, **half_an_answer)
            assert asked.value.revision == seen
        answer = {"override_gate": True, "if_revision": seen}
        with pytest.raises(Forbidden):
            hers.rollouts.resume(rollout_id, **answer)

        site.rollouts.resume(rollout_id, **answer)
        later = site.rollouts.wait(rollout_id)
        assert (later.state, later.wave) == ("paused", 2)
        with pytest.raises(Conflict, match="has changed since you looked"):
            site.rollouts.resume(rollout_id, **answer)
        assert [entry.command for entry in site.system.log()].count("resume") == 1
