import io
import subprocess
import sys

import pytest
import structlog

from rollout import logs
from workflows import markdown

from sites import rollout


@pytest.mark.both_ways
def test_users_text_stays_text_in_the_terminal(make_site):
    site = make_site(1).load()
    site.ok("inventory", "exclude", "pod-01-c01", "--reason", "[red]\x1b[2J:smile:")
    for view in (site("inventory", "list", "--devices"), site("log")):
        assert "[red]\\x1b[2J:smile:" in view.out


def test_users_text_stays_text_in_the_web_ui():
    assert markdown.bullets(["plain, 3 of 4", "[a](b) `c`\n# d"]) == (
        "- plain, 3 of 4\n- `` [a](b) `c`\\n# d ``"
    )
    assert len(markdown.summary("é" * 1000).encode("unicode_escape")) < 400


def test_logs_on_a_terminal_are_for_reading(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    logs.configure()
    structlog.get_logger().warning("device failed", error="\x1b[2J")
    assert "device failed" in terminal.getvalue()
    assert "\x1b[2J" not in terminal.getvalue()
    assert not terminal.getvalue().startswith("{")


def test_help_loads_none_of_the_heavy_libraries():
    code = "import sys, rollout.cli.main; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"typer"} == {"typer", "sqlalchemy", "temporalio", "aiohttp"} & set(
        loaded.stdout.split()
    )


def test_capacity(tmp_path):
    def capacity(*options):
        return rollout(tmp_path, "capacity", "--active-gpus", 32768, *options)

    sized = capacity("--platform", "catalina", "--json").json
    assert (sized["pods"], sized["gpus"]) == (523, 37_656)
    assert capacity("--platform", "gb200-nvl72", "--spare-pods", 4).out.startswith("460 gb200")
    assert "Did you mean 'catalina'" in capacity("--platform", "catalin").err
