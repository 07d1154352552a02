import io
import struct
import zlib
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rollout.emulator import packages
from rollout.files.fwpkg import DamagedError, parse, read_package

from sites import rollout

WORDS = st.text("ABCabc012._-", min_size=1, max_size=20)
ENTRIES = st.builds(packages.Entry, WORDS, st.integers(0, 0xFFFF), st.integers(0, 2**31), WORDS)
BUILT = st.builds(
    lambda entries, name: (
        entries,
        name,
        packages.build(packages.Package("sku", entries), name, 10),
    ),
    st.lists(ENTRIES, min_size=1, max_size=10),
    WORDS,
)


@pytest.mark.parametrize(
    ("name", "revision", "header_size", "crc", "sizes", "signed"),
    [
        ("test_pkg", "1.0", 139, 0x6D72ABF0, [1024], False),
        ("test_pkg_v3_signed", "1.0", 139, 0x6D72ABF0, [1024], True),
        ("rev1.0.fwpkg", "1.0", 326, 0x3BCA22A6, [100, 200, 300], False),
        ("rev1.1.fwpkg", "1.1", 391, 0x4BFB170D, [100, 200, 300], False),
        ("rev1.2.fwpkg", "1.2", 403, 0xA02AE54F, [100, 200, 300], False),
        ("rev1.3.fwpkg", "1.3", 459, 0xB417865C, [100, 200, 300], False),
    ],
)
def test_public_packages(public_data, name, revision, header_size, crc, sizes, signed):
    package = read_package(public_data / "fwpkg" / name)
    assert (package.revision, package.header_size, package.header_crc) == (
        revision,
        header_size,
        crc,
    )
    assert ([c.size for c in package.components], package.signed) == (sizes, signed)
    assert package.version == "VersionString1"


def test_revision_1_3_notices_a_damaged_image_and_allows_a_signature(public_data):
    whole = (public_data / "fwpkg" / "rev1.3.fwpkg").read_bytes()
    trailer = (public_data / "fwpkg" / "test_pkg_v3_signed").read_bytes()[-1024:]
    assert parse(io.BytesIO(whole + trailer)).signed
    with pytest.raises(DamagedError, match="images' checksum"):
        parse(io.BytesIO(whole[:-1] + bytes([whole[-1] ^ 1])))
    with pytest.raises(DamagedError, match="signature is cut short"):
        parse(io.BytesIO(whole + trailer[:500]))


@given(BUILT)
def test_what_the_emulators_own_writer_builds_is_read_back(built):
    entries, name, raw = built
    package = parse(io.BytesIO(raw))
    assert package.version == name
    assert [(c.identifier, c.stamp, c.version) for c in package.components] == [
        (e.identifier, e.stamp, e.version) for e in entries
    ]
    assert list(package.part_names().values()) == [entry.part for entry in entries]


@given(BUILT, st.data())
def test_any_cut_and_any_flipped_bit_of_the_header_is_refused(built, data):
    raw = bytearray(built[2])
    with pytest.raises(DamagedError):
        parse(io.BytesIO(raw[: data.draw(st.integers(0, len(raw) - 1))]))
    header_size = parse(io.BytesIO(raw)).header_size
    raw[data.draw(st.integers(0, header_size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(DamagedError):
        parse(io.BytesIO(raw))


@given(BUILT, st.data())
def test_nonsense_under_a_right_checksum_is_refused_or_stays_inside_the_file(built, data):
    raw = bytearray(built[2])
    end = parse(io.BytesIO(raw)).header_size - 4
    for at in data.draw(st.lists(st.integers(19, end - 1), min_size=1, max_size=4)):
        raw[at] = data.draw(st.integers(0, 255))
    raw[end : end + 4] = struct.pack("<I", zlib.crc32(raw[:end]))
    with suppress(DamagedError):
        assert all(c.offset + c.size <= len(raw) for c in parse(io.BytesIO(raw)).components)


def test_a_draft_manifest_can_be_added_and_expects_what_the_packages_hold(make_site):
    site = make_site(1)
    files, draft = sorted(site.files.bundle.parent.glob("*.fwpkg")), site.path / "draft.yaml"
    shown = site("bundle", "inspect", *files, "--manifest", draft, "--platform", "small")
    assert "97.10.4A.00.01" in shown.out
    images = site.ok("bundle", "add", draft)["images"]
    assert [(i["kind"], i["target"]) for i in images] == [
        ("compute", "bmc"),
        ("compute", "hgx"),
        ("switch", "bmc"),
    ]
    assert images[1]["expect"]["HGX_FW_GPU_*"] == ["97.10.4A.00.01"]
    assert [[name for name in image["expect"] if "ERoT" in name] for image in images] == [
        ["FW_ERoT_BMC_0"],
        ["HGX_FW_ERoT_*"],
        ["MGX_FW_ERoT_*"],
    ]
    assert "File exists" in site("bundle", "inspect", *files, "--manifest", draft).err
    assert yaml.safe_load(draft.read_text())["images"][0]["platforms"] == ["small"]


def test_a_damaged_package_is_refused(make_site):
    site = make_site(1)
    package = site.files.bundle.with_name("small-compute-hgx.fwpkg")
    package.write_bytes(package.read_bytes()[:-1])
    for result in (
        site("bundle", "add", site.files.bundle),
        rollout(site.path, "bundle", "inspect", package),
    ):
        assert (result.code, "it is cut short" in result.err) == (2, True)
    assert not (site.path / "images").exists()
