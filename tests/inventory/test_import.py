import pytest

from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.errors import InputError
from rollout.model.plan import Plan

pytestmark = pytest.mark.usefixtures("each_database")


@pytest.fixture
def site(make_site):
    return make_site(2)


def edited(site, change, encoding="utf-8"):
    path = site.path / "edited.csv"
    path.write_bytes(change(site.files.inventory.read_text()).encode(encoding))
    return site("inventory", "import", path, "--json")


def devices(site):
    return site.ok("inventory", "list")["devices"]


def test_import_then_list(site):
    assert site.ok("inventory", "import", site.files.inventory)["added"] == 22
    first, last = devices(site)[0], devices(site)[-1]
    assert (first["name"], first["node"], first["firmware"]) == ("pod-01-c01", "pod-01-c01", {})
    assert (last["kind"], last["node"], last["rack"]) == ("switch", None, "pod-02-r1")
    assert len(site.ok("inventory", "list", "--select", "rack=*02-r?")["devices"]) == 11


def test_importing_again_updates_by_name_and_keeps_what_a_scan_found(site):
    site.load().ok("inventory", "scan")
    before = devices(site)
    result = edited(site, lambda text: text.replace("pod-01-r1,pod-01-c01", "moved,pod-01-c01"))
    assert result.json.items() >= {"added": 0, "updated": 1, "unchanged": 21, "pods": 2}.items()
    assert devices(site) == [before[0] | {"rack": "moved"}, *before[1:]]


def test_a_new_serial_number_means_versions_that_are_not_known(site):
    site.load().ok("inventory", "scan")
    edited(site, lambda t: t.replace(",node\n", ",node,serial\n").replace("c01\n", "c01,NEW\n", 1))
    assert (devices(site)[0]["serial"], devices(site)[0]["firmware"]) == ("NEW", {})
    scan = site("inventory", "scan", "--json")
    assert (scan.code, list(scan.json["failed"])) == (4, ["pod-01-c01"])
    assert site.ok("inventory", "history", "pod-01-c01")["history"]


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace(",", ";").replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace(",", "\t"), "utf-16"),
        (
            lambda text: "Halle Süd\n\n" + text.replace("fabric,pod", " Fabric , POD") + ",,\n",
            "cp1252",
        ),
    ],
)
def test_files_as_spreadsheets_save_them(site, change, encoding):
    site.load()
    assert edited(site, change, encoding).json["unchanged"] == 22


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",bmc,", ",ip,", ":1: the header lacks bmc"),
        ("c02,compute", "c02,computer", ":3: kind: unknown 'computer'. Did you mean 'compute'?"),
        ("c02,compute,small", "c02,compute,smal", ":3: platform: unknown 'smal'"),
        ("c02,compute,small", "c02,compute,clemente", ":3: pod-01-c02 is clemente in hall-1, but"),
        ("r1,pod-01-c02", "r1,pod-01-c01", ":3: name: pod-01-c01 is on line 2 too"),
        ("bmc/pod-01-c02", "bmc/pod-01-c01", "belongs to pod-01-c01 too"),
        ("c02,compute", "c02,power", ":2: pod-01 has 8 compute trays, and a small pod has 9"),
        ("hall-1,pod-01,", "hall-1,,", ":2: pod: it is empty"),
        ("pod-01-r1", "r\x1b[2J", ":2: rack: 'r\\x1b[2J' can't be a name"),
        ("pod-01-r1", "a,b", ":2: 9 cells under 8 columns"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_imported(site, old, new, message):
    result = edited(site, lambda text: text.replace(old, new, 1))
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert devices(site) == []


def test_an_excluded_switch_blocks_its_pod_until_it_is_taken_back(site):
    site.load().ok("inventory", "exclude", "pod-01-s01", "--reason", "RMA")
    plan = site.plan()
    assert (plan["pods"], plan["blocked"][0]["pod"]) == (1, "pod-01")
    assert site.ok("log")["commands"][-2]["reason"] == "RMA"
    site.ok("inventory", "exclude", "pod-01-s01", "--lift")
    assert site.plan()["pods"] == 2


def test_a_renamed_pod_makes_a_plan_stale_and_is_skipped_by_a_rollout(site):
    stale = Plan.model_validate(site.load().plan())
    assert edited(site, lambda text: text.replace(",pod-02,", ",pod-99,")).code == 0
    fresh = Plan.model_validate(site.plan())
    with Database.open(Home(site.path).database_url).write() as session:
        with pytest.raises(InputError, match="pod-02, which the inventory has lost"):
            lifecycle.start(session, stale, Clock(), Operator("ada"))
        lifecycle.start(session, fresh, Clock(), Operator("ada"))
    assert edited(site, str).json["skipped"] == {"pod-99": fresh.id}


def test_every_bad_row_is_listed_in_one_run(site):
    def spoil(text):
        text = text.replace("bmc/pod-02-c02", "bmc/pod-02-c01").replace("pod-01-r1", "a,b", 1)
        return text.replace(",switch,", ",swatch,")

    lines = [line.split(":")[2] for line in edited(site, spoil).err.splitlines()[:-1]]
    assert lines == ["2", "11", "12", "14", "22", "23"]


def test_a_dry_run_shows_the_difference_and_changes_nothing(site):
    site.load()
    before, commands = devices(site), site.ok("log")
    text = site.files.inventory.read_text().replace("pod-01-r1,pod-01-c01", "moved,pod-01-c01")
    (file := site.path / "new.csv").write_text(text.replace("r1,pod-01-s02", "r1,new-s02"))
    assert "Pass --retire-unlisted" in site("inventory", "import", file).err
    shown = site("inventory", "import", file, "--dry-run", "--retire-unlisted").out.splitlines()
    assert [line.partition(":")[0] for line in shown[:3]] == [
        "+ new-s02",
        "~ pod-01-c01",
        "- pod-01-s02",
    ]
    assert shown[1].endswith("rack pod-01-r1 -> moved")
    assert (devices(site), site.ok("log")) == (before, commands)
    assert site.ok("inventory", "import", file, "--retire-unlisted")["retired"] == 1
    assert site.plan()["pods"] == 2
