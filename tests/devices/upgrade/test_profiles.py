"""Test that a new server needs only a profile, and that bundles choose order and hardware."""

import functools
import http.server
import re
import threading
from pathlib import Path

import pytest
import yaml

from rollout.emulator import packages
from rollout.emulator.faults import Fault

from driving import drive_each_pod
from sites import ONE_TRAY


def upgraded(site):
    pods = drive_each_pod(site)
    assert [(pod["state"], pod["reason"]) for pod in pods.values()] == [("upgraded", None)] * len(
        pods
    )
    assert (site.record["off_target"], site.record["violations"]) == ([], [])


def with_targets(bmc, hgx):
    return ONE_TRAY + f"compute: {{targets: {{bmc: {bmc}, hgx: {hgx}}}}}"


@pytest.fixture
def image_server(tmp_path):
    quiet = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    handler = functools.partial(quiet, directory=tmp_path / "home" / "images")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_device_gets_the_first_way_that_it_offers(make_site, image_server):
    ways = "{via: [multipart, simple_update, raw_push]}"
    faults = {"pod-02-c01": "only_simple_update", "pod-03-c01": "only_raw_push"}
    site = make_site(3, faults=faults, profile=with_targets(ways, ways)).load()
    site.configure(image_url=image_server)
    upgraded(site)


def test_a_server_that_refuses_named_targets(make_site):
    profile = with_targets("{}", "{uris: []}")
    upgraded(make_site(1, faults={"pod-01-c01": "refuses_named_targets"}, profile=profile).load())


def test_the_new_server_model_in_the_docs(make_site, image_server):
    page = (Path(__file__).parents[3] / "docs" / "platforms.md").read_text()
    profile = re.search(r"```yaml\n(# platforms/.*?)```", page, re.DOTALL)[1]
    site = make_site(1, faults={"pod-01-c01": "bios_in_system"}, profile=profile)
    site.devices["pod-01-c01"].add_fault(Fault.ONLY_SIMPLE_UPDATE)

    def expect_the_bios(bundle):
        expect = bundle["images"][1]["expect"]
        expect["BIOS"] = expect.pop("HGX_FW_CPU_*")

    site.edit(site.files.bundle, expect_the_bios)
    site.configure(image_url=image_server)
    upgraded(site.load())
    assert site.ok("inventory", "list")["devices"][0]["firmware"]["BIOS"] == "02.06.06"


@pytest.mark.parametrize(
    ("overlap", "order", "first", "overlapped"),
    [(False, None, "bmc", False), (True, None, "bmc", True), (True, ["hgx", "bmc"], "hmc", False)],
)
def test_images_go_in_turn_unless_the_profile_opts_in_and_a_bundle_can_set_the_order(
    make_site, overlap, order, first, overlapped
):
    site = make_site(1, profile=ONE_TRAY + f"compute: {{overlap_writes: {overlap}}}", speed=600)
    site.edit(site.files.bundle, lambda bundle: bundle.update(order=order and {"compute": order}))
    tray, begun = site.devices["pod-01-c01"], []
    new_task = tray.new_task
    tray.new_task = lambda controller: (
        begun.append((controller, tray.is_writing())),
        new_task(controller),
    )[1]
    upgraded(site.load())
    assert (begun[0][0], begun[1][1]) == (first, overlapped)


def test_only_what_is_off_target_is_flashed(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    for part in site.devices["pod-01-c01"].parts.values():
        if part.controller == "hmc":
            part.active.version = part.family.versions[-1]
    upgraded(site)
    assert site.record["counts"]["uploads"] == 1


def test_images_are_matched_to_their_maker_and_unknown_hardware_is_never_passed(make_site):
    site = make_site(2, faults={"pod-02-c01": "other_maker"}, profile=ONE_TRAY)
    site.edit(
        site.files.bundle,
        lambda b: [i.update(match={"manufacturer": "nvidia"}) for i in b["images"]],
    )
    pods = drive_each_pod(site.load())
    assert pods["pod-01"]["state"] == "upgraded"
    assert (
        "no image for its target bmc matches Other Maker's part OM-1000" in pods["pod-02"]["reason"]
    )

    bundle = yaml.safe_load(site.files.bundle.read_text())
    for image in list(bundle["images"]):
        raw = site.files.bundle.with_name(image["file"]).read_bytes()
        theirs = packages.Package("GB300 other", packages.read(raw, len(raw)).entries)
        site.files.bundle.with_name(f"om-{image['file']}").write_bytes(
            packages.build(theirs, "om", 999)
        )
        bundle["images"].append(
            image | {"file": f"om-{image['file']}", "match": {"part_number": "OM-*"}}
        )
    site.files.bundle.write_text(yaml.safe_dump(bundle | {"name": "both"}))
    site.ok("bundle", "add", site.files.bundle)
    assert list(drive_each_pod(site, bundle="both")) == ["pod-02"]
    assert (site.record["off_target"], site.record["violations"]) == ([], [])


def test_addresses_swapped_after_the_check_power_off_neither_tray(make_site):
    site = make_site(2, profile=ONE_TRAY).load()
    ours, running = site.devices["pod-01-c01"], site.devices["pod-02-c01"]
    ours.disturb = lambda _: site.devices.update({ours.name: running, running.name: ours})
    site.ok("inventory", "exclude", running.name)
    pod = drive_each_pod(site)["pod-01"]
    assert f"its serial number is {running.serial}" in pod["reason"]
    assert (running.power, running.tasks, site.record["violations"]) == ("On", {}, [])
