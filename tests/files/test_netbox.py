import os
from pathlib import Path

import pytest
from aiohttp import web

from sites import rollout, web_server

MAPPING = Path(__file__).parents[2] / "examples" / "netbox.yaml"
SORTS = [("Compute Tray", "GB300 Compute Tray", "c")] * 18
SORTS += [("NVLink Switch", "NVSwitch Tray", "s")] * 9 + [("Leaf", "SN5600", "l")]


def device(number, role, model, letter):
    return {
        "id": number,
        "name": f"a01-{letter}{number}",
        "serial": f"SN{number}",
        "role": {"name": role, "slug": role.lower().replace(" ", "-")},
        "device_type": {"model": model, "display": model},
        "site": {"name": "hall-a"},
        "rack": {"name": "A01"},
        "status": {"value": "active", "label": "Active"},
        "oob_ip": {"address": f"10.0.0.{number}/24"} if letter != "l" else None,
        "custom_fields": {"nvlink_domain": "d7"},
    }


class NetBox:
    def __init__(self):
        self.devices = [device(n, *sort) for n, sort in enumerate(SORTS, start=1)]
        self.asked, self.by_cursor, self.after_a_page = [], False, lambda: None

    async def handle(self, request):
        self.asked.append(dict(request.query))
        if request.headers.get("Authorization") != "Bearer nbt_key.secret":
            return web.json_response({"detail": "no"}, status=403)
        assert request.path == "/api/dcim/devices/"
        key = "start" if self.by_cursor else "offset"
        first = int(request.query.get(key, 0))
        # As behind a proxy, its links name a host that is not ours to call.
        following = request.url.update_query({key: first + 10}).with_port(1)
        page = {
            "count": None if self.by_cursor else len(self.devices),
            "next": str(following) if first + 10 < len(self.devices) else None,
            "results": self.devices[first : first + 10],
        }
        self.after_a_page()
        return web.json_response(page)


@pytest.fixture
def netbox(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETBOX_TOKEN", "nbt_key.secret")
    server = NetBox()
    with web_server(server.handle) as server.url:
        yield server


def load(home, source, *options, mapping=MAPPING):
    return rollout(home, "inventory", "import", source, "--netbox", mapping, "--json", *options)


def listed(home):
    return rollout(home, "inventory", "list", "--json").json["devices"]


def export(path, devices, header="Name;Status;Site;Rack;Role;Type;OOB IP;Serial number"):
    rows = [
        f"{d['name']};Active;hall-a;A01;{d['role']['name']};{d['device_type']['model']};"
        f"{(d['oob_ip'] or {}).get('address', '')};{d['serial']}"
        for d in devices
    ]
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize("by_cursor", [False, True])
def test_its_pages_and_its_export_give_the_same_devices(tmp_path, netbox, by_cursor):
    netbox.by_cursor = by_cursor
    assert load(tmp_path, f"{netbox.url}/dcim/devices/?site=hall-a").json["added"] == 27
    assert [query["site"] for query in netbox.asked] == ["hall-a"] * 3
    switch = listed(tmp_path)[-1]
    assert [switch[key] for key in ("pod", "kind", "platform", "bmc", "serial")] == [
        *("hall-a-A01", "switch", "clemente", "10.0.0.27", "SN27")
    ]
    assert load(tmp_path, export(tmp_path / "n.csv", netbox.devices)).json["unchanged"] == 27


@pytest.mark.both_ways
def test_pods_from_a_custom_field(tmp_path, netbox):
    mapping = tmp_path / "mapping.yaml"
    mapping.write_text(MAPPING.read_text().replace("{site}-{rack}", "{cf_nvlink_domian}"))
    assert "Did you mean 'cf_nvlink_domain'" in load(tmp_path, netbox.url, mapping=mapping).err
    mapping.write_text(mapping.read_text().replace("domian", "domain") + "pods: {d7: seven}\n")
    assert load(tmp_path, netbox.url, mapping=mapping).code == 0
    assert {each["pod"] for each in listed(tmp_path)} == {"seven"}


@pytest.mark.both_ways
def test_each_bad_device_is_named_by_its_address(tmp_path, netbox):
    netbox.devices[2]["oob_ip"] = None
    netbox.devices[12]["device_type"]["model"] = "Other"
    said = load(tmp_path, netbox.url).err
    assert "/api/dcim/devices/3/: a01-c3: it has no oob_ip" in said
    assert "/api/dcim/devices/13/: a01-c13: `platforms` has no match for 'Other'" in said
    assert listed(tmp_path) == []


def test_a_list_that_shifts_between_pages_is_not_trusted(tmp_path, netbox):
    netbox.after_a_page = lambda: netbox.devices.pop(0)
    assert "changed while they were being read" in load(tmp_path, netbox.url).err


def test_a_wrong_token_is_not_shown(tmp_path, netbox, monkeypatch):
    monkeypatch.setenv("NETBOX_TOKEN", "wrong0token")
    said = load(tmp_path, netbox.url).err
    assert ("403" in said, "wrong0token" in said) == (True, False)


def test_the_default_export_lacks_the_bmc(tmp_path, netbox):
    usual = "Name;Status;Site;Rack;Role;Type;IP Address;Tenant"
    said = load(tmp_path, export(tmp_path / "n.csv", netbox.devices, usual)).err
    assert "the header lacks oob_ip. Add those columns" in said


@pytest.mark.parametrize(
    ("field", "heading"), [("primary_ip", "IP Address"), ("primary_ip4", "IPv4 Address")]
)
def test_an_export_is_read_with_the_apis_names(tmp_path, netbox, field, heading):
    rows = [f"Name,Site,Rack,Role,Type,{heading},NVLink domain"]
    for each in netbox.devices[:27]:
        each[field] = each.pop("oob_ip")
        if each["role"]["name"] == "NVLink Switch":
            each["role"] = {"name": "NVLink/Switch v1.5", "slug": "nvlinkswitch-v15"}
        role, model = each["role"]["name"], each["device_type"]["model"]
        rows.append(f"{each['name']},hall-a,A01 (F7),{role},{model},{each[field]['address']},d7")
    del netbox.devices[27:]
    text = MAPPING.read_text().replace("oob_ip", field).replace("NVLink Switch", "nvlinkswitch-v15")
    (mapping := tmp_path / "m.yaml").write_text(
        text.replace("-{rack}", "-{rack}-{cf_nvlink_domain}")
    )
    assert load(tmp_path, netbox.url, mapping=mapping).json["added"] == 27
    (file := tmp_path / "n.csv").write_text("\n".join(rows))
    assert load(tmp_path, file, mapping=mapping).json["unchanged"] == 27
    mapping.write_text(text.replace("nvlinkswitch-v15", "nvsw"))
    assert "roles' names, not their slugs" in load(tmp_path / "new", file, mapping=mapping).err


@pytest.mark.parametrize("value", [["p1"], [{"name": "p1"}, {"name": "p2"}], {"a": 1}])
def test_a_field_with_several_values_names_nothing(tmp_path, netbox, value):
    netbox.devices[2]["custom_fields"]["nvlink_domain"] = value
    assert load(tmp_path, netbox.url, "--dry-run").code == 0
    mapping = tmp_path / "mapping.yaml"
    mapping.write_text(MAPPING.read_text().replace("{site}-{rack}", "{nvlink_domain}"))
    said = load(tmp_path, netbox.url, mapping=mapping).err
    assert "/3/: a01-c3: its nvlink_domain holds a list or an object" in said
    file = export(
        tmp_path / "n.csv", netbox.devices, "Name;A;Site;Rack;Role;Type;OOB IP;NVLink domain"
    )
    file.write_text(file.read_text().replace(";SN3\n", ";p1,p2\n"))
    assert ":4: a01-c3: its nvlink_domain holds a list" in load(tmp_path, file, mapping=mapping).err


@pytest.mark.parametrize("no_proxy", ["127.0.0.1", "other.example, 127.0.0.0/8", "*"])
def test_the_proxy_is_used_unless_no_proxy_names_the_host(tmp_path, netbox, monkeypatch, no_proxy):
    proxy = NetBox()  # it answers for the server behind it
    with web_server(proxy.handle) as address:
        monkeypatch.setenv("HTTP_PROXY", address.removeprefix("http://"))
        monkeypatch.setenv("NO_PROXY", "other.example")
        assert load(tmp_path, netbox.url).json["added"] == 27
        assert (len(proxy.asked), len(netbox.asked)) == (3, 0)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert load(tmp_path, netbox.url).code == 0
        assert (len(proxy.asked), len(netbox.asked)) == (3, 3)


def test_https_is_tunnelled_and_no_secret_leaks(tmp_path, netbox, monkeypatch):
    asked = []

    async def refuse(request):
        asked.append((request.method, {name for name in request.headers if "Author" in name}))
        return web.Response(status=407)

    with web_server(refuse) as address:
        monkeypatch.setenv("HTTPS_PROXY", address.replace("//", "//ada:hunter2@"))
        said = load(tmp_path, netbox.url.replace("http:", "https:")).err
    assert asked == [("CONNECT", {"Proxy-Authorization"})]
    assert f"through the proxy {address} (it answered 407)" in said
    assert "hunter2" not in said


def test_ethernet_switches_with_their_planes_and_pods(tmp_path, netbox):
    leaf, spine = netbox.devices[-1], device(29, "Spine", "DCS-7060X6-64PE", "p")
    for each in netbox.devices:
        each["custom_fields"] |= {"plane": None, "serves": None}
        each["primary_ip"] = None
    leaf["custom_fields"]["serves"] = [{"id": 1, "name": "A01"}]
    spine["custom_fields"] = {"plane": 3, "serves": None}
    leaf["primary_ip"], spine["primary_ip"] = {"address": "10.1.0.1/24"}, {"address": "10.1.0.2/24"}
    netbox.devices.append(spine)
    mapping = MAPPING.parent / "ethernet" / "netbox.yaml"
    assert load(tmp_path, netbox.url, mapping=mapping).err == ""
    assert [(d["platform"], d["pod"], d.get("plane"), d["os"]) for d in listed(tmp_path)[-2:]] == [
        ("cumulus", "hall-a-A01", None, "10.1.0.1"),
        ("eos", "", "3", "10.1.0.2"),
    ]
