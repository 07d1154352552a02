import pytest
from bundles import PLATFORM, bundle, catalogue_of

from rollout.model.platform import Kind

BUNDLES = [
    bundle("old", bmc={"BMC": "1", "EROT": "1"}, hgx={"GPU_*": "1"}),
    bundle("slow", bmc={"BMC": "2", "EROT": "2"}, hgx={"GPU_*": "2"}),
    bundle("has-it", bmc={"BMC": "5"}),
    bundle("fix", "old", fix=True, bmc={"BMC": ["2.1", "5"]}),
    bundle("next", bmc={"BMC": "3", "EROT": "3"}, hgx={"GPU_*": "3"}),
    bundle("one-gpu", "next", hgx={"GPU_0": "4"}),
    bundle("second-fix", "old", fix=True, bmc={"BMC": "2.2"}),
    bundle("after-fix", requires="fix", bmc={"BMC": "6"}),
    bundle("gpus", requires="slow", hgx={"GPU_*": "7"}),
    bundle("last", requires="gpus", bmc={"BMC": "8", "EROT": "8"}, hgx={"GPU_*": "8"}),
]
KNOWN = catalogue_of(BUNDLES)
UNSTAMPED = catalogue_of(BUNDLES, stamped=False)
NOTHING = dict.fromkeys(["BMC", "EROT", "GPU_0", "GPU_1"])


def expected(release):
    images = release.images_for(PLATFORM, Kind.COMPUTE)
    wanted = [(name, to[0]) for image in images for name, to in image.off_target(NOTHING).items()]
    assert len(dict(wanted)) == len(wanted), "two images speak for one component"
    return dict(wanted)


def test_a_fix_brings_only_itself():
    assert expected(KNOWN.wanted("fix", ["slow"])) == {"BMC": "2.1"}
    assert KNOWN.layers_after("fix", ["slow"], PLATFORM) == ["slow", "fix"]


def test_an_older_bundle_does_not_undo_a_fix():
    assert expected(KNOWN.wanted("slow", ["old", "fix"])) == {
        "BMC": "2.1",
        "EROT": "2",
        "GPU_0": "2",
        "GPU_1": "2",
    }
    assert KNOWN.layers_after("slow", ["old", "fix"], PLATFORM) == ["slow", "fix"]


def test_unless_the_fix_names_that_bundles_version_as_having_it():
    assert expected(KNOWN.wanted("has-it", ["old", "fix"])) == {"BMC": "5"}


def test_a_newer_bundle_replaces_it():
    assert expected(KNOWN.wanted("next", ["slow", "fix"]))["BMC"] == "3"
    assert KNOWN.layers_after("next", ["slow", "fix"], PLATFORM) == ["next"]


def test_any_other_bundle_brings_what_it_extends():
    assert expected(KNOWN.wanted("one-gpu", [])) == {
        "BMC": "3",
        "EROT": "3",
        "GPU_0": "4",
        "GPU_1": "3",
    }


def test_a_bundle_for_some_targets_leaves_the_rest_of_the_baseline_showing():
    layers = KNOWN.layers_after("has-it", ["slow"], PLATFORM)
    assert expected(KNOWN.release(layers)) == {"BMC": "5", "GPU_0": "2", "GPU_1": "2"}


@pytest.mark.parametrize("added", [BUNDLES, BUNDLES[::-1]])
def test_the_order_of_adding_does_not_say_what_is_newer(added):
    known = catalogue_of(added)
    bmc = {name: expected(known.wanted(name, ["old", "fix"]))["BMC"] for name in ("slow", "next")}
    assert bmc == {"slow": "2.1", "next": "3"}
    assert expected(known.wanted("fix", ["old", "second-fix"])) == {"BMC": "2.2"}
    assert expected(known.wanted("second-fix", ["old", "fix"])) == {"BMC": "2.2"}


@pytest.mark.parametrize(
    ("name", "bmc"), [("next", "2.1"), ("has-it", "5"), ("after-fix", "6"), ("second-fix", "2.2")]
)
def test_without_stamps_a_fix_stays_unless_a_manifest_says_otherwise(name, bmc):
    assert expected(UNSTAMPED.wanted(name, ["old", "fix"]))["BMC"] == bmc


def test_a_fix_that_was_replaced_does_not_come_back():
    assert expected(UNSTAMPED.wanted("next", ["old", "fix", "after-fix"]))["BMC"] == "3"


def test_a_stepping_stone_stays_in_the_layers_where_nothing_replaces_it():
    assert KNOWN.stones(KNOWN.release(["last"])) == ["slow", "gpus"]
    assert KNOWN.layers_after("last", ["old"], PLATFORM) == ["last"]
    assert KNOWN.layers_after("gpus", ["old"], PLATFORM) == ["slow", "gpus"]
    assert KNOWN.layers_after("gpus", ["next"], PLATFORM) == ["next", "gpus"]
    assert expected(KNOWN.release(KNOWN.layers_after("gpus", ["old", "fix"], PLATFORM))) == {
        "BMC": "2.1",
        "EROT": "2",
        "GPU_0": "7",
        "GPU_1": "7",
    }
