"""Inventories as people keep them: workbooks, ranges and Slurm's blocks; and the export."""

import csv
import io
import zipfile
from datetime import date

import openpyxl
import pytest
from sqlalchemy import update

from rollout.db.database import Database
from rollout.db.tables import ComponentRow, DeviceRow
from rollout.files import ranges
from rollout.files.home import Home

from sites import rollout

HEADER = ["fabric", "pod", "rack", "name", "kind", "platform", "bmc", "serial"]
RACK = """fabric,pod,rack,name,kind,platform,bmc,node
a,p1,r1,c[01-18],compute,clemente,10.0.0.[101-118],gpu[1-9,11-19]
a,p1,r1,s[1:9],switch,clemente,s[1-9].example,
""".replace("gpu[1-9,11-19]", '"gpu[1-9,11-19]"')


@pytest.fixture
def run(tmp_path):
    return lambda *arguments: rollout(tmp_path / "home", "inventory", *arguments)


@pytest.fixture
def load(tmp_path, run):
    def load(text, *options):
        (tmp_path / "in.csv").write_text(text)
        return run("import", tmp_path / "in.csv", *options)

    return load


def devices(run):
    return {device["name"]: device for device in run("list", "--json").json["devices"]}


def server(name, rack="r1", serial=None):
    return ["a", name, rack, name, "compute", "hgx-h100", f"{abs(hash(name))}.example", serial]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_ranges_pair_up_in_the_order_written(load, run):
    assert load(RACK).code == 0
    assert len(devices(run)) == 27
    assert (devices(run)["c10"]["bmc"], devices(run)["c10"]["node"]) == ("10.0.0.110", "gpu11")
    assert ranges.expand("r[2,1]n[08-10]")[2:4] == ["r2n10", "r1n08"]
    assert ranges.expand("[2001:db8::1]:443") == ["[2001:db8::1]:443"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("101-118", "101-117", ":2: bmc: it stands for 17 values, and `name` for 18"),
        ("[01-18]", "[18-01]", ":2: [18-01] runs backwards"),
        ("[01-18]", "[1-99999][1-99999]", ":2: c[1-99999][1-99999] stands for over 100,000"),
        ("10.0.0.[101-118]", "10.0.0.1", ":2: bmc: https://10.0.0.1 belongs to c01 too"),
        ("a,p1,r1,s", "a,p,r,n[1-99999],power,x,y\n" * 31 + "a,p1,r1,s", "over 450,000 devices"),
        ("s[1-9].example,", 's[1-9].example,"x\nmore', ":3: a cell runs on to line 4"),
        ("a,p1,r1,s", 'a,p,r,x,power,y,z,"\na,p,r,w,power,y,v,"\na,p1,r1,s', "3: a cell runs on"),
        ("[01-18]", "[01-x]", ":2: bmc: it stands for 18 values"),
        ("a,p1,r1,s", "a,p1,r[1-x],s", ":3: rack: r[1-x] is not a range"),
        ("101-118", "001-018", ":2: bmc: 10.0.0.001 has a number that begins with 0"),
        ("a,p1,r1,s", "a,p1,#REF!,s", ":3: rack: its formula failed"),
    ],
)
def test_what_cannot_be_meant_is_refused(load, old, new, message):
    assert message in load(RACK.replace(old, new)).err


def test_a_workbook_is_read_from_the_sheet_that_has_the_header(tmp_path, run):
    rows = [
        ["Hall A"],
        [],
        [*map(str.upper, HEADER), "Notes"],
        server("h1", 7, 82),
        [],
        server("h2"),
    ]
    path = workbook(tmp_path / "in.xlsx", notes=[["hello"]], devices=rows)
    book = openpyxl.load_workbook(path)
    book["devices"]["H4"].number_format = "00000000"
    book.save(path)
    assert run("import", path).code == 0
    assert (devices(run)["h1"]["rack"], devices(run)["h1"]["serial"]) == ("7", "00000082")


def test_what_a_spreadsheet_has_mangled_is_named(tmp_path, run):
    rows = [HEADER, server("h1", date(2026, 1, 2)), server("h2", serial=1234567890123456789)]
    path = workbook(tmp_path / "in.xlsx", one=rows, two=[HEADER, server("h3", serial="007")])
    assert "Name one with --sheet" in run("import", path).err
    said = run("import", path, "--sheet", "one").err
    assert ":2: rack: the spreadsheet made it the date" in said
    assert ":3: serial: a spreadsheet has rounded it" in said
    assert run("import", path, "--sheet", "two").code == 0
    assert "leading zeros" in run("import", workbook(path, s=[HEADER, server("h3", serial=7)])).err


def test_files_past_the_limits_are_refused_unread(tmp_path, run, monkeypatch):
    with (path := tmp_path / "vast.csv").open("wb") as file:
        file.truncate(2**30)
    assert "over 128 MiB" in run("import", path).err
    path.write_text(",".join(HEADER) + "\n" * 2_000_001)
    assert "over 2,000,000 lines" in run("import", path).err
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("sheet", "x" * 2000)
    assert "not a whole .xlsx" in run("import", path).err
    monkeypatch.setattr("rollout.files.workbook.LARGEST_WORKBOOK", 1000)
    assert "it unpacks to over" in run("import", path).err


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_export_then_import_changes_nothing_and_makes_no_formula(tmp_path, load, run, suffix):
    names = ["=1+1", "+cmd", "-x", "@SUM(A1)", "'=quoted", "'plain", 'a;=b,"c"', "Süd 日本", "007"]
    rows = io.StringIO()
    csv.writer(rows).writerows([HEADER, *(server(n, serial=f"S[1-2]{n}") for n in names)])
    assert load(rows.getvalue().replace("'=", "''=")).code == 0
    assert sorted(devices(run)) == sorted(names)
    path = tmp_path / f"out{suffix}"
    assert run("export", path).code == 0
    assert run("import", path, "--json").json["unchanged"] == len(names)
    if suffix == ".xlsx":
        cells = [cell for row in openpyxl.load_workbook(path).active for cell in row if cell.value]
        assert {cell.data_type for cell in cells} == {"s"}
    else:
        table = csv.reader(path.read_text().splitlines(), delimiter=",\t"[suffix == ".tsv"])
        assert not [cell for row in table for cell in row if cell.startswith(tuple("=+-@"))]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_an_export_has_versions_as_text_and_imports_again(tmp_path, load, run, suffix):
    versions = {"BMC": "1.10", "=A1": "=1+1", "serial": "#N/A", "odd": 'a\n"b";\x1b', "none": None}
    many = {f"part-{n:03}": "v" * 5000 for n in range(300)}
    assert load(ONE + OTHER).code == 0
    with Database.open(Home(tmp_path / "home").database_url).write() as session:
        rows = [("h1", versions), ("h2", versions | many)]
        session.add_all(
            ComponentRow(device=d, name=n, version=v) for d, own in rows for n, v in own.items()
        )
    path = tmp_path / f"out{suffix}"
    assert run("export", path).code == 0
    again = run("import", path, "--json")
    assert (again.json["unchanged"], again.err) == (2, "")
    if suffix == ".xlsx":
        sheet = openpyxl.load_workbook(path).active
        assert {cell.data_type for row in sheet for cell in row if cell.value} == {"s"}
        table = list(sheet.values)
    else:
        table = list(csv.reader(path.read_text().splitlines(), delimiter=",\t"[suffix == ".tsv"]))
    first, second = (dict(zip(table[0], row, strict=True)) for row in table[1:])
    assert (first["firmware:BMC"], first["firmware:odd"]) == ("1.10", 'a\\n"b";\\x1b')
    assert first["firmware:=A1"] == ("=1+1" if suffix == ".xlsx" else "'=1+1")
    assert second["firmware_others"].startswith("part-195=vvv")
    assert run("export", "--json").json["devices"][0]["firmware"] == versions
    assert "firmware" not in run("export", "--no-versions").out


CONF = """# blocks
blockname=b1 \\
  Nodes=gpu[1-9],gpu[11-19]  # the rack
BlockName=empty
BlockSizes=18
"""
YAML = """- {topology: flat, flat: true}
- topology: blocks
  block: {block_sizes: [18], blocks: [{block: b1, nodes: "gpu[1-9,11-19]"}, {block: empty}]}
"""


@pytest.mark.parametrize(("name", "text"), [("topology.conf", CONF), ("topology.yaml", YAML)])
def test_slurms_blocks_are_the_pods(tmp_path, load, run, name, text):
    no_pods = RACK.replace("pod,", "").replace("p1,", "")
    (topology := tmp_path / name).write_text(text.replace("11-19", "11-18"))
    assert ":2: no block has the node gpu19" in load(no_pods, "--topology", topology).err
    topology.write_text(text)
    assert "gpu1 is in the block b1" in load(RACK, "--topology", topology).err
    elsewhere = no_pods.replace("r1,s", "r2,s")
    assert ":3: the rack of s1 has no tray" in load(elsewhere, "--topology", topology).err
    assert load(no_pods, "--topology", topology).code == 0
    assert {device["pod"] for device in devices(run).values()} == {"b1"}


def racks(*names):
    rows = (f"a,{r},{r}c[01-18],compute,clemente,{r}c[01-18].x\n" for r in names)
    more = (f"a,{r},{r}s[1-9],switch,clemente,{r}s[1-9].x\n" for r in names)
    return "".join(["fabric,rack,name,kind,platform,bmc\n", *rows, *more])


def pods(run):
    return {device["rack"]: device["pod"] for device in devices(run).values()}


def topograph(*names, halves=("01-18",), comments=True):
    blocks = enumerate(((rack, half) for rack in names for half in halves), start=1)
    return "".join(
        f"# block{n:03}=nvl-{rack}\n" * comments + f"BlockName=block{n:03} Nodes={rack}c[{half}]\n"
        for n, (rack, half) in blocks
    )


@pytest.mark.parametrize("halves", [("01-18",), ("01-09", "10-18")])
def test_topographs_comments_name_the_pods(tmp_path, load, run, halves):
    (topology := tmp_path / "topology.conf").write_text(topograph("b", "c", halves=halves))
    assert load(racks("b", "c"), "--topology", topology).code == 0
    topology.write_text(topograph("a", "b", "c", halves=halves) + "BlockSizes=9,18\n")
    done = load(racks("a", "b", "c"), "--topology", topology, "--json").json
    assert (done["added"], done["updated"]) == (27, 0)
    assert pods(run) == {"a": "nvl-a", "b": "nvl-b", "c": "nvl-c"}
    topology.write_text(topograph("a") + "# block001=other\n")
    assert ":3: block001 is named nvl-a too" in load(racks("a"), "--topology", topology).err


def test_renumbered_blocks_are_refused_and_renamed_pods_are_reported(tmp_path, load):
    (topology := tmp_path / "topology.conf").write_text(topograph("b", "c", comments=False))
    assert load(racks("b", "c"), "--topology", topology).code == 0
    topology.write_text(topograph("a", "b", "c", comments=False))
    assert "blocks were renumbered" in load(racks("a", "b", "c"), "--topology", topology).err
    topology.write_text(topograph("a", "b", "c"))
    assert "54 devices moved" in load(racks("a", "b", "c"), "--topology", topology).out


def partition(name, nodes, block="block1", default=False):
    blocks = f"{{blocks: [{{block: {block}, nodes: '{nodes}'}}]}}"
    return f"- {{topology: {name}, cluster_default: {default}, block: {blocks}}}\n"


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (partition("x", "ac[01-18]"), {"a": "x-block1", "b": "y-block1"}),
        (partition("x", "ac[01-18]", default=True), {"a": "block1", "b": "y-block1"}),
        (partition("x", "ac[01-18]", "own"), {"a": "own", "b": "block1"}),
        (
            partition("x", "ac[01-18]", "own") + partition("same", "ac[01-18]"),
            {"a": "own", "b": "block1"},
        ),
        (
            partition("part", "ac[01-04]") + partition("x", "ac[01-18]", "own", default=True),
            {"a": "own", "b": "block1"},
        ),
    ],
)
def test_the_topologies_of_partitions_are_merged(tmp_path, load, run, first, expected):
    (topology := tmp_path / "topology.yaml").write_text(first + partition("y", "bc[01-18]"))
    assert load(racks("a", "b"), "--topology", topology).code == 0
    assert pods(run) == expected


def test_topologies_that_disagree_are_refused(tmp_path, load):
    text = partition("x", "ac[01-18]") + partition("y", "ac[01-04]")
    (topology := tmp_path / "topology.yaml").write_text(text)
    assert ":2: ac01 is in block1 of x too" in load(racks("a"), "--topology", topology).err


ONE = "fabric,pod,rack,name,kind,platform,bmc\nhall-a,p1,r1,h1,compute,hgx-h100,10.0.0.1\n"
OTHER = "hall-a,p2,r1,h2,compute,hgx-h100,10.0.0.2\n"


@pytest.mark.parametrize("heading", ["S/N", "Serial No.", "SerialNumber", "serial #"])
def test_usual_headings_are_read_and_the_others_are_named(load, run, heading):
    text = ONE.replace("bmc\n", f"BMC IP,Node Name,{heading},Owner,,\n")
    done = load(text.replace(".1\n", ".1,gpu1,SN1,ada,stray,\n"), "--json")
    assert (devices(run)["h1"]["node"], devices(run)["h1"]["serial"]) == ("gpu1", "SN1")
    assert "not read: Owner, column 11, which has no heading. " in done.err
    assert done.json["warnings"][0] in done.err


def test_of_two_headings_for_a_column_one_is_read_and_one_named(load, run):
    done = load(ONE.replace("bmc\n", "bmc,S/N,Serial No\n").replace(".1\n", ".1,A,B\n"))
    assert (devices(run)["h1"]["serial"], "not read: S/N." in done.err) == ("B", True)


@pytest.mark.parametrize(
    "comment", ["#" + OTHER, " # " + OTHER, '"#hall-a"' + OTHER[6:], '# a,"b\n', "#" + ",x" * 20]
)
def test_a_row_that_begins_with_a_hash_is_a_comment(load, run, comment):
    above = "# pod,fabric,rack,name,kind,platform,bmc\n" + "# note\n" * 30
    assert ":34: a row that begins with # is a comment" in load(above + ONE + comment).err
    assert [(d["name"], d["fabric"]) for d in devices(run).values()] == [("h1", "hall-a")]


def test_what_only_looks_like_a_comment(tmp_path, load, run):
    assert "its formula failed" in load(ONE.replace("hall-a", "#REF!")).err
    moved = ONE.replace("fabric,pod", "pod,fabric").replace("hall-a,p1", "p1,#hall-a")
    assert ":2: fabric: it begins with #" in load(moved).err
    assert load("#" + ONE.replace("hall-a", "'#1")).code == 0
    assert devices(run)["h1"]["fabric"] == "#1"
    for name in ("out.csv", "out.xlsx"):
        run("export", tmp_path / name)
        assert run("import", tmp_path / name, "--json").json["unchanged"] == 1
    path = workbook(tmp_path / "in.xlsx", s=[HEADER, ["#a", *server("h2")[1:]], server("h3")])
    assert run("import", path, "--json").json["added"] == 1


@pytest.mark.parametrize(
    ("old", "new"), [("hall-a", "Hall-A"), ("p2", "P1"), ("r1", "R1"), ("h2", "H1")]
)
def test_names_that_differ_only_in_case_are_refused(load, old, new):
    said = load(ONE + OTHER.replace(old, new)).err
    assert all(part in said for part in ("in.csv:3: ", f"{new!r} differs only", "in.csv:2. "))
    assert load(ONE).code == 0
    assert "in the inventory (h1)" in load(ONE.splitlines(True)[0] + OTHER.replace(old, new)).err
    assert load(ONE.replace("hall-a", "Hall-A")).code == 0


@pytest.mark.parametrize(
    "address",
    [
        *("10100200101", "10.0.1", "10.0.0.256", "10.0.0.1.5", "10.0.0.x", "0x0a000001", "1.01E10"),
        *("https://10.0.1/a", "10.0.1:443", "10..0.1", "0.0.0.0", "::", "224.0.0.1", "10.0.0.1:0"),
        *("-", "a..b", "bmc-.example", "TBD", "x" * 64),
    ],
)
def test_an_address_that_no_device_can_have_is_refused(load, address):
    assert ":2: bmc: " in load(ONE.replace("10.0.0.1", address)).err
    with_os = ONE.replace("bmc\n", "bmc,os\n").replace(".1\n", f".1,{address}\n")
    assert ":2: os: " in load(with_os).err


def test_odd_names_and_addresses_that_were_stored_earlier_still_load(tmp_path, load, run):
    assert load(ONE + OTHER.replace("10.0.0.2", "1st_bmc.7.example.")).code == 0
    with Database.open(Home(tmp_path / "home").database_url).write() as session:
        session.execute(update(DeviceRow).filter_by(name="h1").values(bmc="10.0.1", node="H2"))
    assert load(run("export").out, "--json").json["unchanged"] == 2
    assert run("replace", "h1").code == 0
