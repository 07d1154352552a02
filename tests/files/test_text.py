"""Text is read in the encodings that editors and spreadsheets save, and binary is refused."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollout.files.text import decode
from rollout.model.errors import InputError

PATH = Path("file.csv")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\x1a\ufeff")))
@example("€ü“")
@example("# coding: cp1252\nné")
def test_any_text_is_read_back_from_utf_8_or_with_a_byte_order_mark(text):
    assert decode(PATH, text.encode()) == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decode(PATH, f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("rows", [0, 1, 100_000])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accented_letter_is_read_wherever_it_is(encoding, rows):
    text = "f1,pod-01,r1,10.0.0.1\n" * rows + "é"
    assert decode(PATH, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "raw",
    [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", bytes(100), b"\x81\x8d", "a,b\n".encode("utf-16")[:-1]],
)
def test_a_binary_or_truncated_file_is_refused(raw):
    with pytest.raises(InputError, match="not a text file"):
        decode(PATH, raw)
