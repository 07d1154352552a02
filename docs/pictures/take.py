"""The README's pictures, of a real rollout. Needs Chromium.

python docs/pictures/take.py status|report HOME ID
"""

import io
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI

from rollout.db.database import Database
from rollout.files.home import Home
from rollout.queries.report_data import read_report_data
from rollout.queries.status import rollout_status
from rollout.report.html.page import render
from rollout.report.status import watch_view

_TERMINAL = """<body style="margin: 0; color: {foreground}; background: {background}">
<pre style="margin: 0; padding: 16px; font: 14px/1.35 monospace; width: 100ch">{code}</pre>"""


def main(which: str, home: str, rollout_id: str) -> None:
    with Database.open(Home(Path(home)).database_url).read() as session:
        if which == "report":
            html = render(read_report_data(session, rollout_id))
        else:
            console = Console(file=io.StringIO(), record=True, width=100, height=24)
            console.print(watch_view(rollout_status(session, rollout_id)))
            html = console.export_html(theme=MONOKAI, code_format=_TERMINAL, inline_styles=True)
    path = Path(__file__).with_name(f"{which}.png")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1150, "height": 1470})
        page.set_content(html)
        (page if which == "report" else page.locator("pre")).screenshot(path=path)


if __name__ == "__main__":
    main(*sys.argv[1:])
