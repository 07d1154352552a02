from rollout.model.bundle import Bundle
from rollout.model.platform import Kind
from rollout.model.release import Catalogue

from fleets import PLATFORMS

PLATFORM = PLATFORMS["clemente"]


def bundle(name, extends=None, fix=False, **targets):
    common = {"platforms": "clemente", "kind": "compute"}
    common |= {"activation": "controller_reset"} if fix else {}
    images = [
        {"file": name, "target": t, "expect": expect} | common for t, expect in targets.items()
    ]
    return Bundle(name=name, extends=extends, images=images)


KNOWN = Catalogue(
    [
        bundle("old", bmc={"BMC": "1", "EROT": "1"}, hgx={"GPU_*": "1"}),
        bundle("slow", bmc={"BMC": "2", "EROT": "2"}, hgx={"GPU_*": "2"}),
        bundle("has-it", bmc={"BMC": "5"}),
        bundle("fix", "old", fix=True, bmc={"BMC": ["1.1", "5"]}),
        bundle("next", bmc={"BMC": "3", "EROT": "3"}, hgx={"GPU_*": "3"}),
        bundle("one-gpu", "next", hgx={"GPU_0": "4"}),
    ]
)
NOTHING = dict.fromkeys(["BMC", "EROT", "GPU_0", "GPU_1"])


def expected(release):
    images = release.images_for(PLATFORM, Kind.COMPUTE)
    wanted = [(name, to[0]) for image in images for name, to in image.off_target(NOTHING).items()]
    assert len(dict(wanted)) == len(wanted), "two images speak for one component"
    return dict(wanted)


def test_a_fix_brings_only_itself():
    assert expected(KNOWN.wanted("fix", ["slow"])) == {"BMC": "1.1"}
    assert KNOWN.layers_after("fix", ["slow"], PLATFORM) == ["slow", "fix"]


def test_a_bundle_from_before_the_fix_does_not_undo_it():
    assert expected(KNOWN.wanted("slow", ["old", "fix"])) == {
        "BMC": "1.1",
        "EROT": "2",
        "GPU_0": "2",
        "GPU_1": "2",
    }
    assert KNOWN.layers_after("slow", ["old", "fix"], PLATFORM) == ["slow", "fix"]


def test_unless_the_fix_names_that_bundles_version_as_having_it():
    assert expected(KNOWN.wanted("has-it", ["old", "fix"])) == {"BMC": "5"}


def test_a_bundle_from_after_the_fix_replaces_it():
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
