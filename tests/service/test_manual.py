"""docs/python.md says what the API does."""

import re
from pathlib import Path

import rollout
from rollout.service.roles import LEAST_ROLE

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def test_the_examples_print_what_the_page_shows(make_site, monkeypatch, capsys):
    site = make_site(4).serve()
    monkeypatch.setenv("ROLLOUT_HOME", str(site.path))
    monkeypatch.chdir(site.path)
    examples = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)
    assert len(examples) == PAGE.count("```python")
    names = {}
    for code, shown in examples:
        exec(code, names)
        assert capsys.readouterr().out == shown
    site.assert_clean()


def test_its_table_of_calls_is_the_table_of_roles():
    rows = re.findall(r"(?m)^\| `([a-z]+)` \|(.*)\|$", PAGE)
    listed = {
        f"{resource}.{call}": role
        for resource, cells in rows
        for role, cell in zip(rollout.Role, cells.split("|"), strict=True)
        for call in re.findall(r"`(.+?)`", cell)
    }
    assert listed == LEAST_ROLE
