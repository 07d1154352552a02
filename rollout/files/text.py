"""Reading a text file as editors and spreadsheets save it."""

import codecs
from pathlib import Path

from rollout.model.errors import InputError

_LARGEST_FILE = 512 * 2**20

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if len(raw) > _LARGEST_FILE:
        raise InputError(f"{path}: it is over {_LARGEST_FILE >> 20} MiB. Is it the right file?")
    marked = [encoding for mark, encoding in _MARKS if raw.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
    raise InputError(f"{path}: it is not a text file. Save it as UTF-8 text.")
