"""Reads and draws the views of the live pages. They are the same for every viewer."""

from rollout.control.state.rollout import RolloutRecord
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.errors import InputError
from rollout.model.status import Status
from rollout.queries.overview import read_overview
from rollout.queries.report_data import read_report_data
from rollout.report.html.live import TemporalLinks, View, fleet_view, rollout_view
from rollout.service.rollout_records import has_no_server
from workflows.contracts import RolloutRef
from workflows.links import rollout_link, workflow_link


def draw_fleet(home: Home, database: Database) -> View:
    with database.read() as session:
        overview = read_overview(session, has_no_server(home))
    return fleet_view(overview, {each.id: _links(home, each, []) for each in overview.live})


def draw_rollout(home: Home, database: Database, rollout_id: str) -> View:
    with database.read() as session:
        RolloutRecord(session, rollout_id)  # which refuses a plan that has not been started
        data = read_report_data(session, rollout_id, has_no_server(home))
    assert data.history
    status = data.history.status
    busy = [name for name, pod in status.pods.items() if pod.phase]
    return rollout_view(data, status, _links(home, status, busy))


def _links(home: Home, status: Status, pods: list[str]) -> TemporalLinks | None:
    """Return the links for a rollout, or for its rollback if it has one."""
    ref = RolloutRef(status.rollback or status.id, status.bundle)
    try:
        workflow, all_workflows = workflow_link(home, ref.workflow_id), rollout_link(home, ref.id)
    except InputError:  # a mistake in site.yaml must not hide the page
        return None
    if not (workflow and all_workflows):
        return None
    ids = {pod: ref.pod_workflow_id(pod, status.pods[pod].minutes is not None) for pod in pods}
    of_pods = {pod: workflow_link(home, its_id) or all_workflows for pod, its_id in ids.items()}
    return TemporalLinks(workflow, all_workflows, of_pods)
