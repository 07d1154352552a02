"""One device's way to a release: directions, downgrades, its own fixes, stones and floors."""

import pytest
from bundles import PLATFORM, bundle, catalogue_of

from rollout.model.discovery import Discovery
from rollout.model.platform import Kind
from rollout.model.upgrade_path import Change, Start, UpgradePath


def whole(name, version, **more):
    return bundle(name, bmc={"BMC": version, "EROT": version}, hgx={"GPU_*": version}, **more)


BUNDLES = [
    whole("one", "1"),
    whole("two", "2"),
    bundle("fix", "one", fix=True, bmc={"BMC": ["2.5", "4"]}),
    whole("three", "3", requires="two"),
    whole("four", "4", requires="three"),
    bundle("late-fix", "four", fix=True, requires="four", bmc={"BMC": "4.5"}),
    bundle("switch-1", kind="switch", bmc={"BMC": "1"}),
    bundle("switch-2", kind="switch", bmc={"BMC": "2"}),
    bundle("switch-fix", "switch-2", fix=True, kind="switch", bmc={"BMC": "2.5"}),
    bundle("switch-3", kind="switch", bmc={"BMC": "3"}),
]


def path(to, runs, kind=Kind.COMPUTE, known=None, found=None, security=None, **others):
    known = known or catalogue_of(BUNDLES)
    versions = dict.fromkeys(["BMC", "EROT", "GPU_0"], runs) | others if runs else {}
    start = Start(PLATFORM, kind, None, versions, Discovery(said={}, **found or {}))
    return UpgradePath(known, known.release([to]), start, security or {})


def written(way):
    return [[f"{i.file} {' '.join(i.expect)}" for i in step] for step in way.steps]


def test_the_direction_comes_from_packages_or_the_device_and_never_from_the_text():
    assert path("two", "2").changes == []
    assert path("two", "1").changes[0] == Change("BMC", "1", "2", "up")
    assert path("one", "2").changes[0] == Change("BMC", "2", "1", "down")
    assert path("two", "0.9").changes[0].direction == "unknown"
    assert path("two", None).changes[0] == Change("BMC", None, "2", "unknown")
    for stamps, direction in (
        ({"0.9": 99}, "down"),
        ({"0.9": 20}, "unknown"),
        ({"x": 9}, "unknown"),
    ):
        assert (
            path("two", "0.9", found={"stamps": {"BMC": stamps}}).changes[0].direction == direction
        )


def test_a_downgrade_must_be_allowed_if_the_device_refuses_it_or_it_undoes_a_fix():
    assert "refuses" in path("one", "2").downgrade
    assert path("one", "9").downgrade is None
    accepted = path("switch-1", "2", Kind.SWITCH)
    assert (accepted.goes_down, accepted.downgrade) == (True, None)
    assert "undoes the fix switch-fix" in path("switch-1", "3", Kind.SWITCH).downgrade


def test_a_device_keeps_a_fix_that_its_pod_does_not_list():
    kept = path("two", "1", BMC="2.5")
    assert (written(kept), kept.downgrade) == ([["two EROT", "two GPU_*"]], None)
    assert path("two", "2", BMC="2.5").changes == []
    assert path("three", "2", BMC="2.5").changes[0] == Change("BMC", "2.5", "3", "up")


def test_a_device_keeps_neither_a_banned_fix_nor_a_version_that_the_fix_only_accepts():
    known = catalogue_of(BUNDLES, banned=["fix"])
    assert path("two", "2", known=known, BMC="2.5").changes == [Change("BMC", "2.5", "2", "down")]
    assert "undoes the fix fix" in path("two", "2", BMC="4").downgrade


@pytest.mark.parametrize("stamped", [True, False])
@pytest.mark.parametrize(
    ("runs", "stones"),
    [(None, ["two", "three"]), ("1", ["two", "three"]), ("2", ["three"]), ("3", []), ("4", [])],
)
def test_each_starting_point_has_its_own_path(runs, stones, stamped):
    way = path("four", runs, known=catalogue_of(BUNDLES, stamped))
    assert [stone.bundle for stone in way.stones] == stones
    assert {(change.old, change.new) for change in way.changes} == {(runs, "4")} - {("4", "4")}


def test_a_part_that_is_past_a_stone_is_left_out_of_it():
    assert written(path("three", "1", BMC="2.5")) == [
        ["two EROT", "two GPU_*"],
        ["three BMC EROT", "three GPU_*"],
    ]


def test_a_stone_stands_in_the_way_only_of_a_device_that_needs_it():
    known = catalogue_of(BUNDLES, banned=["two"])
    assert path("four", "1", known=known).obstacle == "it must run two first, and two is banned"
    assert path("four", "2", known=known).obstacle is None
    assert "needs a power cycle" in path("late-fix", "3").obstacle
    assert path("late-fix", "4").obstacle is None


@pytest.mark.parametrize(
    ("floor", "level", "is_below"), [(2, 1, True), (2, 2, False), (2, None, False)]
)
def test_a_floor_blocks_a_version_that_is_known_to_be_below_it(floor, level, is_below):
    security = {"BMC": {"1": level}} if level else {}
    way = path("one", "2", found={"floors": {"BMC": floor}}, security=security)
    assert bool(way.obstacle) == is_below
