"""A listing that is too long for a table."""

from rollout.report.text import listing


def test_a_long_listing_is_aligned_and_its_text_stays_text():
    rows = [("日本", "[red]\x1b"), *[("a", None)] * 500]
    lines = listing(("Name", "Note"), rows).split("\n")
    assert [line.rstrip() for line in lines[:3]] == ["Name  Note", "日本  [red]\\x1b", "a"]
    assert len(lines) == 502
