"""Ethernet switches in the inventory and in bundles."""

import pytest

from sites import ONE_TRAY

HEADER = "fabric,pod,rack,name,kind,platform,os,plane\n"
LEAF = "hall-1,pod-01 pod-02,n1,leaf,ethernet,cumulus,10.0.0.1,\n"
SPINE = "hall-1,,n1,spine,ethernet,eos,10.0.0.2,a\n"


@pytest.fixture
def site(make_site):
    return make_site(2, profile=ONE_TRAY).load()


def load(site, text, *options):
    (site.path / "switches.csv").write_text(text)
    return site("inventory", "import", site.path / "switches.csv", "--json", *options)


def places(site, *selectors):
    devices = site.ok("inventory", "list", *(f"--select={each}" for each in selectors))["devices"]
    return {d["name"]: (d["pod"], d.get("plane")) for d in devices if d["kind"] == "ethernet"}


@pytest.mark.usefixtures("each_database")
def test_an_import_its_export_and_a_retirement(site):
    assert load(site, HEADER + LEAF + SPINE).json["added"] == 2
    assert places(site) == {"leaf": ("pod-01 pod-02", None), "spine": ("", "a")}
    assert (list(places(site, "pod=pod-02")), list(places(site, "plane=a"))) == (
        ["leaf"],
        ["spine"],
    )
    assert load(site, site("inventory", "export").out).json["unchanged"] == 4
    site.ok("inventory", "retire", "spine", "--yes", "--reason", "gone")
    assert list(places(site)) == ["leaf"]


@pytest.mark.parametrize("pods", ['"pod-02, pod-01"', "pod-[01-02]", "pod-01;pod-02 "])
def test_a_leafs_pods_as_people_write_them(site, pods):
    assert load(site, HEADER + LEAF.replace("pod-01 pod-02", pods)).code == 0
    assert places(site) == {"leaf": ("pod-01 pod-02", None)}


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (LEAF.replace("pod-02", "pod-20"), "no pod is named 'pod-20'"),
        (LEAF.replace("10.0.0.1,", "10.0.0.1,b"), "just one of them"),
        (LEAF.replace("pod-01 pod-02", ""), "just one of them"),
        (LEAF.replace("hall-1", "hall-2"), "pod-01 is not in hall-2"),
        (LEAF.replace("cumulus", "cumulous"), "Did you mean 'cumulus'"),
        (LEAF.replace("10.0.0.1", ""), "os: it is empty"),
        (LEAF.replace("leaf", "pod-01-c01"), "is, or was, a tray"),
        (SPINE.replace("spine", "other"), "10.0.0.2 belongs to spine too"),
        (SPINE.replace("spine", "other").replace("2,a", "3,A"), "differs only in case"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_stored(site, row, said):
    result = load(site, HEADER + SPINE + row)
    assert (result.code, said in result.err, "switches.csv:3" in result.err) == (2, True, True), (
        result
    )
    assert places(site) == {}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"target": "bmc"}, "Write `target: os`"),
        ({"expect": {"eos": "1"}}, "expect: {os: VERSION}"),
        ({"platforms": ["small"]}, "not an Ethernet platform"),
        ({"kind": "switch"}, "Write `ethernet`"),
    ],
)
def test_a_bad_image_is_refused(make_site, change, said):
    site = make_site(1, profile=ONE_TRAY, planes=2)
    site.edit(site.files.bundle, lambda bundle: bundle["images"][-1].update(change))
    assert said in site("bundle", "add", site.files.bundle).err


def test_a_site_with_no_switches_is_shown_nothing_about_them(site):
    site.ok("inventory", "scan")
    plan = site.plan()
    shown = [site(*each.split()).out for each in ("inventory list --json", "inventory export")]
    shown += [site("status", "--json").out, site("status").out, str(plan)]
    assert [w for w in ("ethernet", "plane", "switches") if w in "".join(shown).lower()] == []


def test_doctor_reads_switches_and_says_what_they_lack(make_site):
    site = make_site(1, profile=ONE_TRAY, planes=2, faults={"hall-1-spine-1-1": "unreachable"})
    checks = {each["check"]: each for each in site.load()("doctor", "--json").json["checks"]}
    assert (checks["devices"]["ok"], checks["switches"]["ok"]) == (True, False)
    assert "hall-1-spine-1-1" in checks["switches"]["detail"]


def test_a_spine_in_a_fabric_that_nothing_else_is_in_gets_a_warning(site):
    (warning,) = load(site, HEADER + SPINE.replace("hall-1", "hal-1")).json["warnings"]
    assert "'hal-1' is new, and has spines but no pod" in warning
