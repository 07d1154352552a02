from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.files.home import Home
from rollout.files.manifest import read_manifest
from rollout.files.platforms import load_platforms
from rollout.files.yaml_file import load
from rollout.model.bundle import Bundle
from rollout.model.device import base_url
from rollout.model.errors import InputError
from rollout.model.jobs import Jobs
from rollout.model.policy import Policy
from rollout.model.values import CountOrShare, format_duration, parse_duration

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def write(tmp_path):
    def write(text, name="file.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_the_examples_load_and_the_policy_there_is_the_default():
    assert load(EXAMPLES / "policy.yaml", Policy) == Policy()
    assert load(EXAMPLES / "jobs.yaml", Jobs).jobs[0].spare_replicas == 1
    assert len(load(EXAMPLES / "bundle.yaml", Bundle).images) == 3
    assert Home(EXAMPLES).scheduler.kind == "http"


def test_versions_stay_exactly_as_written(write):
    image = (
        "{file: f, platforms: a, kind: compute, target: bmc, expect: {A: 1.10, B: [00000082, no]}}"
    )
    bundle = load(write(f"name: 2026.10\nimages: [{image}]"), Bundle)
    assert bundle.name == "2026.10"
    assert bundle.images[0].expect == {"A": ["1.10"], "B": ["00000082", "no"]}


def test_a_version_matches_but_for_case_and_padding_and_a_missing_one_never_does():
    image = load(EXAMPLES / "bundle.yaml", Bundle).images[1]
    seen = {
        "HGX_FW_BMC_0": " gb200nvl-26.12-1 ",
        "HGX_FW_FPGA_0": "312e3530",
        "HGX_FW_FPGA_1": None,
    }
    assert set(image.off_target(seen)) == {"HGX_FW_GPU_*", "HGX_FW_FPGA_1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budget:\n  p09: 2h", ":2: budget.p09: unknown key. Did you mean 'p90'?"),
        ("\nbudget: {p90: 120}", ":2: budget.p90: '120' is not a duration. Write it like"),
        ("waves: [50%, 10%]", ":1: waves: 10% follows 50%. Sizes are cumulative"),
        ("waves:\n- 1\n- 150%", ":3: waves[1]: '150%' is neither a count"),
        ("limits: {pods_out: 0}", "limits.pods_out: 0 would let nothing happen"),
        ("max_wait: 1d\nmax_wait: 2d", ":2: max_wait: it is set twice"),
        ("budget:\n\tp90: 2h", ":2: not valid YAML"),
        ("- 1", ":1: it should hold `key: value` lines"),
        ("waves: &a [*a]", "levels deep"),
        ("stage_while_running: maybe", "it should be true or false"),
        ("windows: [{days: [mon]}]", "windows[0].from: it is missing"),
        ("canary: {rule_out: 4}", "Use 2, 3, 5 or 10"),
        ("canary: {probes: [{name: a}]}", "canary.probes[0]: it needs a `command`"),
    ],
)
def test_a_bad_policy_gets_its_line_and_a_fix(write, text, message):
    with pytest.raises(InputError) as error:
        load(write(text), Policy)
    assert message in str(error.value)


@given(st.integers(0, 10**10))
def test_durations_survive_a_round_trip(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == pytest.approx(
        milliseconds / 1000
    )


@given(st.integers(0, 100), st.integers(0, 10**6))
def test_a_share_is_rounded_up_exactly(percent, total):
    share = CountOrShare.parse(str(CountOrShare.parse(f"{percent}%")))
    assert share.of(total) == -(-percent * total // 100)


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("BMC-1.example", "https://bmc-1.example"),
        ("10.0.0.5:8443", "https://10.0.0.5:8443"),
        ("fd00::5", "https://[fd00::5]"),
        ("https://gateway:443/rack1/redfish/v1/", "https://gateway/rack1"),
    ],
)
def test_addresses(address, url):
    assert base_url(address) == url


@pytest.mark.parametrize("address", ["10.0.0.5/24", "ftp://a", "a b", "a:port", "https://u:pw@a"])
def test_bad_addresses(address):
    with pytest.raises(ValueError, match="address"):
        base_url(address)


def test_the_six_shipped_platforms():
    shapes = {
        name: (p.racks, p.compute_trays, p.gpus_per_tray, p.switch_trays, p.gpus_needed, p.kw)
        for name, p in load_platforms().items()
    }
    assert shapes == {
        "catalina": (2, 36, 2, 18, 64, 120),
        "clemente": (1, 18, 4, 9, 64, 135),
        "san-miguel": (1, 18, 4, 9, 64, 170),
        "gb200-nvl72": (1, 18, 4, 9, 72, 120),
        "gb300-nvl72": (1, 18, 4, 9, 72, 135),
        "hgx-h100": (0, 1, 8, 0, 8, 10),
    }


def test_a_site_adds_platforms_and_overrides_gpus_needed(write, tmp_path):
    write("extends: clemente\ntimes: {host_boot: 9m}", "platforms/ours.yaml")
    write("platforms: {ours: {gpus_needed: 68}}", "site.yaml")
    ours = Home(tmp_path).platforms["ours"]
    assert (ours.times.host_boot, ours.times.aux_cycle, ours.trays_needed) == (540, 240, 17)


def test_the_environment_overrides_site_yaml_and_its_mistakes_name_it(write, tmp_path, monkeypatch):
    write("scheduler: {kind: http, url: 'http://a'}\nspeed: 2", "site.yaml")
    monkeypatch.setenv("ROLLOUT_SCHEDULER__URL", "http://b")
    assert (Home(tmp_path).scheduler.url, Home(tmp_path).site.speed) == ("http://b", 2)
    monkeypatch.setenv("ROLLOUT_SPEED", "fast")
    with pytest.raises(InputError, match=r"^ROLLOUT_SPEED: "):
        _ = Home(tmp_path).site


@pytest.mark.parametrize(
    "match", ["{part_number: }", "{manufacturer: A, part_number: null}", "{}", ""]
)
def test_an_empty_match_is_refused_in_a_manifest_and_still_loads_once_stored(write, match):
    write("firmware", "f")
    image = "file: f, platforms: clemente, kind: compute, target: bmc, expect: {A: 1}"
    path = write(f"name: b\nimages:\n- {{{image}, match: {match} }}")
    with pytest.raises(InputError, match=r":3: images\[0\].match.*would match everything"):
        read_manifest(path, load_platforms())
    assert Bundle.model_validate(load(path, Bundle).model_dump(mode="json"))
    assert read_manifest(write(f"name: b\nimages: [{{{image}, match: null}}]"), load_platforms())


@pytest.mark.parametrize("match", ["{vendor: }", "[{vendor: A}, {oem: }]"])
def test_an_empty_value_in_a_dialects_match_is_refused(write, tmp_path, match):
    write(f"match: {match}", "dialects/ours.yaml")
    with pytest.raises(InputError, match="would match everything"):
        load_platforms(tmp_path)
