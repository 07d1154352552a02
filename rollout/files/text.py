"""Reads a text file as editors and spreadsheets save it."""

import math
import os
from pathlib import Path

from charset_normalizer import from_bytes

from rollout.files.limits import LARGEST_TABLE
from rollout.model.errors import InputError

# Without a byte order mark, a file is read as UTF-8 if it is valid UTF-8, and else as cp1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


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
    """Decode a file's bytes, or raise InputError if they are not text."""
    # The library scores samples by how much they look like prose, which tables and YAML don't.
    # That would refuse some valid UTF-8, or read it as cp1252. A sample of one character and no
    # threshold turn the scoring off. The whole file must still decode.
    match = from_bytes(
        raw,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,  # a cell that says "charset=..." declares nothing
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(f"{path}: it is not a text file. Save it as UTF-8 text.")
    return text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
