"""Reads a PLDM firmware package (DMTF DSP0267), revisions 1.0 to 1.3, signed or not."""

import struct
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rollout.model.errors import InputError

_REVISIONS = {
    uuid.UUID("f018878c-cb7d-4943-9800-a02f059aca02").bytes: 1,
    uuid.UUID("1244d264-8d7d-4718-a030-fc8a56587d5a").bytes: 2,
    uuid.UUID("3119ce2f-e80a-4a99-af6d-46f8b121f6bf").bytes: 3,
    uuid.UUID("7b291c99-6db6-4208-801b-02026e463c78").bytes: 4,
}
_ENCODINGS = {1: "ascii", 2: "utf-8", 3: "utf-16", 4: "utf-16-le", 5: "utf-16-be"}
_DESCRIPTORS = {
    0x0000: "PCI vendor",
    0x0001: "IANA number",
    0x0002: "UUID",
    0x0100: "PCI device",
    0x0101: "PCI subsystem vendor",
    0x0102: "PCI subsystem",
    0x0103: "PCI revision",
}
_VENDOR_DEFINED = 0xFFFF
_NO_STAMP = 0xFFFFFFFF
_SIGNATURE_MARK, _SIGNATURE_SIZE = bytes.fromhex("5f32cb08"), 1024
_LONGEST_HEADER = 0xFFFF  # its size is a 16-bit field


class DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Component:
    identifier: int
    version: str
    stamp: int | None
    offset: int
    size: int


@dataclass(frozen=True)
class DeviceRecord:
    image_set: str
    descriptors: list[tuple[str, str]]  # each one's name, and its bytes in hex
    components: list[int]  # indexes
    downstream: bool


@dataclass(frozen=True)
class Package:
    revision: str
    version: str
    header_size: int
    header_crc: int
    signed: bool  # it has NVIDIA's trailer. Only the device can check the signature.
    records: list[DeviceRecord]
    components: list[Component]

    def part_names(self) -> dict[int, str]:
        """Return the components' names by index. NVIDIA lists them in each record's image set."""
        names: dict[int, str] = {}
        for record in self.records:
            listed = record.image_set.split(",")
            if len(listed) == len(record.components) and not record.downstream:
                names |= dict(zip(record.components, listed, strict=True))
        return names


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.at = 0

    def take(self, size: int) -> bytes:
        if size < 0 or self.at + size > len(self._data):
            raise DamagedError("a field runs past the end of its header or record")
        self.at += size
        return self._data[self.at - size : self.at]

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def text(self, kind: int, size: int) -> str:
        return self.take(size).decode(_ENCODINGS.get(kind, "latin-1"), "replace").rstrip("\0")


def is_package(path: Path) -> bool:
    """Return whether a file is a PLDM package. NVOS and network card images are not."""
    with path.open("rb") as file:
        return path.suffix.lower() in (".fwpkg", ".pldm") or file.read(16) in _REVISIONS


def read_package(path: Path) -> Package:
    try:
        with path.open("rb") as file:
            return parse(file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except DamagedError as error:
        raise InputError(f"{path} is not a valid package: {error}. Fetch it again.") from None


def parse(file: BinaryIO) -> Package:
    """Parse and verify a package, or raise DamagedError. Only the header is held in memory."""
    head = file.read(_LONGEST_HEADER)
    revision = _REVISIONS.get(head[:16])
    if revision is None:
        raise DamagedError("it doesn't begin with the UUID of revision 1.0 to 1.3")
    _, stated, size = struct.unpack("<16sBH", _Cursor(head).take(19))
    checksums = 2 if revision >= 4 else 1
    if stated != revision:
        raise DamagedError("its revision byte doesn't agree with its UUID")
    if size > len(head):
        raise DamagedError("it ends inside its header")
    whole = _Cursor(head[:size])
    header = _Cursor(whole.take(size - 4 * checksums))
    header_crc, *payload_crc = whole.numbers("I" * checksums)
    if zlib.crc32(head[: size - 4 * checksums]) != header_crc:
        raise DamagedError("its header's checksum is wrong")

    header.take(32)
    bitmap_bits, kind, length = header.numbers("HBB")
    if bitmap_bits % 8:
        raise DamagedError("its component bitmap is not a whole number of bytes")
    version = header.text(kind, length)
    records = [
        _record(header, revision, bitmap_bits // 8, downstream)
        for downstream in ((False, True) if revision >= 2 else (False,))
        for _ in range(header.numbers("B")[0])
    ]
    components = [_component(header, revision) for _ in range(header.numbers("H")[0])]
    if header.at != size - 4 * checksums:
        raise DamagedError("its header's size doesn't agree with its contents")
    if not components or any(i >= len(components) for r in records for i in r.components):
        raise DamagedError("it lacks a component that it refers to")

    end = file.seek(0, 2)
    images_end = max(component.offset + component.size for component in components)
    if images_end > end:
        raise DamagedError(f"it is cut short: {end:,} bytes of {images_end:,}")
    if min(component.offset for component in components) < size:
        raise DamagedError("an image overlaps its header")
    file.seek(images_end)
    signed = file.read(len(_SIGNATURE_MARK)) == _SIGNATURE_MARK
    if signed and end - images_end < _SIGNATURE_SIZE:
        raise DamagedError("its signature is cut short")
    # Whether the checksum covers a signature is not specified, so either will do.
    if payload_crc and all(_crc(file, size, stop) != payload_crc[0] for stop in {images_end, end}):
        raise DamagedError("its images' checksum is wrong")
    return Package(f"1.{revision - 1}", version, size, header_crc, signed, records, components)


def _record(header: _Cursor, revision: int, bitmap_size: int, downstream: bool) -> DeviceRecord:
    record = _Cursor(header.take(header.numbers("H")[0] - 2))
    descriptor_count, flags, kind, length, data_size = record.numbers("BIBBH")
    manifest_size = record.numbers("I")[0] if revision >= 4 else 0
    bitmap = int.from_bytes(record.take(bitmap_size), "little")
    image_set = record.text(kind, length)
    if downstream and flags & 1:
        record.take(4)  # the least comparison stamp for self-activation
    descriptors = [_descriptor(record) for _ in range(descriptor_count)]
    record.take(data_size + manifest_size)
    components = [index for index in range(bitmap.bit_length()) if bitmap >> index & 1]
    return DeviceRecord(image_set, descriptors, components, downstream)


def _descriptor(record: _Cursor) -> tuple[str, str]:
    kind, size = record.numbers("HH")
    data = _Cursor(record.take(size))
    name = _DESCRIPTORS.get(kind, f"type 0x{kind:04X}")
    if kind == _VENDOR_DEFINED:
        name = data.text(*data.numbers("BB"))
    return name, data.take(size - data.at).hex()


def _component(header: _Cursor, revision: int) -> Component:
    _, identifier, stamp, _, _, offset, size, kind, length = header.numbers("HHIHHIIBB")
    version = header.text(kind, length)
    if revision >= 3:
        header.take(header.numbers("I")[0])
    return Component(identifier, version, None if stamp == _NO_STAMP else stamp, offset, size)


def _crc(file: BinaryIO, start: int, stop: int) -> int:
    crc = 0
    file.seek(start)
    while chunk := file.read(min(stop - file.tell(), 2**20)):
        crc = zlib.crc32(chunk, crc)
    return crc
