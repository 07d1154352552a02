"""Reading a text file as editors and spreadsheets save it."""

import codecs
import os
from pathlib import Path

from rollout.files.limits import LARGEST_TABLE
from rollout.model.errors import InputError

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path, largest: int = LARGEST_TABLE) -> bytes:
    try:
        with path.open("rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > largest
            raw = b"" if is_too_large else file.read(largest + 1)  # a pipe has no size
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if is_too_large or len(raw) > largest:
        raise InputError(f"{path}: it is over {largest >> 20} MiB. Is it the right file?")
    return raw


def read_text(path: Path, largest: int = LARGEST_TABLE) -> str:
    return decode(path, read_bytes(path, largest))


def decode(path: Path, raw: bytes) -> str:
    marked = [encoding for mark, encoding in _MARKS if raw.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
    raise InputError(f"{path}: it is not a text file. Save it as UTF-8 text.")
