"""Build links to the Temporal web UI."""

from urllib.parse import quote, urlencode

from rollout.files.home import Home
from workflows.discovery import running_server


def _workflows(home: Home) -> str | None:
    settings = home.site.temporal
    server = None if settings.ui or settings.address else running_server(home)
    ui = server.ui if server else settings.ui
    return ui and f"{ui.rstrip('/')}/namespaces/{quote(settings.namespace, safe='')}/workflows"


def rollout_link(home: Home, rollout_id: str) -> str | None:
    """Return a link to the list of a rollout's workflows, or None if no web UI is known."""
    base = _workflows(home)
    return base and f"{base}?" + urlencode({"query": f'Rollout="{rollout_id}"'})


def workflow_link(home: Home, workflow_id: str) -> str | None:
    """Return a link to one workflow, or None if no web UI is known."""
    base = _workflows(home)
    return base and f"{base}/{quote(workflow_id, safe='')}"
