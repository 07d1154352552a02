"""Reads a text file as editors and spreadsheets save it."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from rollout.files.limits import LARGEST_TABLE, LONGEST_ROW, MOST_LINES
from rollout.model.errors import InputError

# Without a byte order mark, a file is read as UTF-8 if it is valid UTF-8, and else as cp1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_END_OF_FILE = "\x1a"  # old Windows tools write it
_CHUNK = 2**20  # characters


def read_bytes(path: Path, largest: int = LARGEST_TABLE) -> bytes:
    try:
        with path.open("rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > largest
            raw = b"" if is_too_large else file.read(largest + 1)  # a pipe has no size
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if is_too_large or len(raw) > largest:
        raise InputError(f"{path}: it is over {largest >> 20} MiB. Check the path, or split it.")
    return raw


def read_text(path: Path, largest: int = LARGEST_TABLE) -> str:
    return decode(path, read_bytes(path, largest))


def decode(path: Path, raw: bytes) -> str:
    """Decode a file's bytes, or raise InputError if they are not text."""
    with _refusing_binary(path):
        text = raw.decode(_encoding(path, raw))
    if "\0" in text:
        raise _not_text(path)
    return text.removesuffix(_END_OF_FILE)


class Lines:
    """Yields a text file's lines as often as asked, and holds only its bytes in between."""

    def __init__(self, path: Path, raw: bytes) -> None:
        """Raise InputError if the bytes are not text, or have too many lines."""
        self._path, self._raw, self._encoding = path, raw, _encoding(path, raw)
        text, lines = self._open(), 0
        with _refusing_binary(path):
            while chunk := text.read(_CHUNK):
                if "\0" in chunk:
                    raise _not_text(path)
                if (lines := lines + chunk.count("\n")) > MOST_LINES:
                    raise InputError(f"{path}: it has over {MOST_LINES:,} lines. Split it.")

    def __iter__(self) -> Iterator[str]:
        text, number = self._open(), 0
        while line := text.readline(LONGEST_ROW + 1):
            number += 1
            if len(line) > LONGEST_ROW:
                raise InputError(
                    f"{self._path}:{number}: the line has over {LONGEST_ROW:,} characters. "
                    "Put each row on a line of its own."
                )
            yield line.removesuffix(_END_OF_FILE)

    def _open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self._raw), self._encoding)


def _encoding(path: Path, raw: bytes) -> str:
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
    if match is None:
        raise _not_text(path)
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


@contextmanager
def _refusing_binary(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise _not_text(path) from None


def _not_text(path: Path) -> InputError:
    return InputError(f"{path}: it is not a text file. Save it as UTF-8 text.")
