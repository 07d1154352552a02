"""Build and read emulated firmware packages: real DSP0267 1.0 headers around made-up images."""

import struct
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

_REVISION_1_0 = uuid.UUID("f018878c-cb7d-4943-9800-a02f059aca02").bytes + b"\x01"
_NVIDIA = struct.pack("<HHI", 0x0001, 4, 5703)
_ASCII, _VENDOR_DEFINED, _FIRMWARE, _USE_STAMP, _AC_CYCLE = 1, 0xFFFF, 0x000A, 2, 1 << 5
_SKU_TITLE = b"APSKU"
_RELEASED = struct.pack("<h3s5BHB", 0, bytes(3), 0, 0, 0, 1, 1, 2026, 0)
_COMPONENT = struct.Struct("<HHIHHIIBB")
# An image must have room for its first line, which names its part and version.
_SHORTEST_IMAGE = 128
# The header's size is a 16-bit field.
LONGEST_HEADER = 0xFFFF


@dataclass(frozen=True)
class Entry:
    part: str
    identifier: int
    stamp: int
    version: str


@dataclass(frozen=True)
class Package:
    sku: str
    entries: tuple[Entry, ...]


def build(package: Package, name: str, image_bytes: int) -> bytes:
    count = len(package.entries)
    bitmap = ((1 << count) - 1).to_bytes((count + 7) // 8, "little")
    parts = ",".join(entry.part for entry in package.entries).encode()
    sku = bytes([_ASCII, len(_SKU_TITLE)]) + _SKU_TITLE + package.sku.encode()
    record = struct.pack("<BIBBH", 2, 0, _ASCII, len(parts), 0) + bitmap + parts
    record += _NVIDIA + struct.pack("<HH", _VENDOR_DEFINED, len(sku)) + sku
    middle = _RELEASED + struct.pack("<HBB", len(bitmap) * 8, _ASCII, len(name)) + name.encode()
    middle += struct.pack("<BH", 1, len(record) + 2) + record + struct.pack("<H", count)

    table_size = sum(_COMPONENT.size + len(entry.version.encode()) for entry in package.entries)
    size = len(_REVISION_1_0) + 2 + len(middle) + table_size + 4
    each = max(image_bytes // count, _SHORTEST_IMAGE)
    header = _REVISION_1_0 + struct.pack("<H", size) + middle
    for index, entry in enumerate(package.entries):
        fixed = (_FIRMWARE, entry.identifier, entry.stamp, _USE_STAMP, _AC_CYCLE)
        version = entry.version.encode()
        header += _COMPONENT.pack(*fixed, size + index * each, each, _ASCII, len(version)) + version
    return (
        header
        + struct.pack("<I", zlib.crc32(header))
        + b"".join(build_image(e, each) for e in package.entries)
    )


def read(head: bytes, total_size: int) -> Package | None:
    """Parse a package from the first bytes of an upload, or return None if it is not valid."""
    try:
        (size,) = struct.unpack_from("<H", head, 17)
        (checksum,) = struct.unpack_from("<I", head, size - 4)
        if not head.startswith(_REVISION_1_0) or checksum != zlib.crc32(head[: size - 4]):
            return None
        bitmap_bits, _, name_length = struct.unpack_from("<HBB", head, 32)
        start = 36 + name_length + 1
        record_length, _, _, _, parts_length, _ = struct.unpack_from("<HBIBBH", head, start)
        at = start + 11 + bitmap_bits // 8
        parts = head[at : at + parts_length].decode().split(",")
        sku = head[at + parts_length : start + record_length].partition(_SKU_TITLE)[2].decode()
        at = start + record_length + 2
        entries = []
        for part in parts:
            _, identifier, stamp, _, _, offset, length, _, chars = _COMPONENT.unpack_from(head, at)
            at += _COMPONENT.size + chars
            if offset + length > total_size:
                return None
            entries.append(Entry(part, identifier, stamp, head[at - chars : at].decode()))
        return Package(sku, tuple(entries))
    except (struct.error, UnicodeDecodeError):
        return None


def build_image(entry: Entry, size: int) -> bytes:
    """Make up one component's image. On its own it stands for the formats other than PLDM."""
    return f"emulated {entry.part} {entry.version}\n".encode().ljust(size, b"\xff")


def read_image(path: Path) -> Entry | None:
    try:
        with path.open("rb") as file:
            return image_entry(file.read(_SHORTEST_IMAGE))
    except OSError:
        return None


def image_entry(image: bytes) -> Entry | None:
    try:
        mark, part, version = image[:_SHORTEST_IMAGE].partition(b"\n")[0].decode().split()
    except ValueError:
        return None
    return Entry(part, 0, 0, version) if mark == "emulated" else None
