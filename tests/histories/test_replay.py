"""A worker can be upgraded in the middle of a rollout only if it replays what its elders wrote."""

import asyncio
import gzip
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from workflows.definitions import rollout_workflow
from workflows.worker.worker import WORKFLOWS, workflow_runner

HISTORIES = {
    file.name: WorkflowHistory.from_json(
        file.name.split(".")[1], gzip.decompress(file.read_bytes()).decode()
    )
    for file in sorted(Path(__file__).parent.glob("*.json.gz"))
}


def kind(history):
    return history.events[0].workflow_execution_started_event_attributes.workflow_type.name


def replay(history, runner):
    return asyncio.run(
        Replayer(workflows=WORKFLOWS, workflow_runner=runner).replay_workflow(history)
    )


@pytest.mark.parametrize("name", HISTORIES)
def test_a_stored_history_replays(name):
    assert replay(HISTORIES[name], workflow_runner()).replay_failure is None


def test_every_kind_of_workflow_has_one():
    assert set(map(kind, HISTORIES.values())) == {"Canary", "Rollout", "Pod"}
    assert len(WORKFLOWS) == 3


def test_a_change_that_would_break_a_running_rollout_is_caught(monkeypatch):
    monkeypatch.setattr(rollout_workflow, "_launch", lambda pod: workflow.sleep(1))
    history = next(each for each in HISTORIES.values() if kind(each) == "Rollout")
    with pytest.raises(workflow.NondeterminismError):
        replay(history, UnsandboxedWorkflowRunner())
