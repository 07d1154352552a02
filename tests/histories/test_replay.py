"""A worker can be upgraded in the middle of a rollout only if it replays what its elders wrote."""

import asyncio
import gzip
import re
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from workflows.definitions import rollout_workflow
from workflows.worker.worker import WORKFLOWS, workflow_runner

from .record import LOCAL, texts_in

HISTORIES = {
    file.name: WorkflowHistory.from_json(
        file.name.split(".")[1], gzip.decompress(file.read_bytes()).decode()
    )
    for file in sorted(Path(__file__).parent.glob("*.json.gz"))
}


def beginning(history):
    return history.events[0].workflow_execution_started_event_attributes


def kind(history):
    return beginning(history).workflow_type.name


def activities(history):
    """The name and the outcome of each, in the order that they ended."""
    ended = []
    for event in history.events:
        for outcome in ("completed", "failed"):
            if event.HasField(field := f"activity_task_{outcome}_event_attributes"):
                scheduled = history.events[getattr(event, field).scheduled_event_id - 1]
                name = scheduled.activity_task_scheduled_event_attributes.activity_type.name
                ended.append(f"{name} {outcome}")
    return ", ".join(ended)


def replay(history, runner):
    return asyncio.run(
        Replayer(workflows=WORKFLOWS, workflow_runner=runner).replay_workflow(history)
    )


@pytest.mark.parametrize("name", HISTORIES)
def test_a_stored_history_replays(name):
    assert replay(HISTORIES[name], workflow_runner()).replay_failure is None


def test_every_kind_of_workflow_has_one():
    kinds = {"Canary", "Converge", "Rollout", "Pod", "Probes", "Switches"}
    assert set(map(kind, HISTORIES.values())) == kinds
    assert len(WORKFLOWS) == len(kinds)


def test_a_rollout_continues_as_new_and_its_next_run_completes():
    ends = [history.events[-1] for history in HISTORIES.values() if kind(history) == "Rollout"]
    next_runs = {
        end.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        for end in ends
        if end.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW
    }
    assert EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED in [
        history.events[-1].event_type
        for history in HISTORIES.values()
        if beginning(history).original_execution_run_id in next_runs
    ]


@pytest.mark.parametrize(
    "steps",
    [
        "activate failed, release completed",
        "probe failed, .*probe completed",
        "release completed, late_trays completed, release completed",
    ],
)
def test_failed_activities_and_late_trays_are_among_them(steps):
    assert any(re.search(steps, activities(history)) for history in HISTORIES.values())


def test_none_names_a_path_or_a_host():
    texts = texts_in([history.to_json_dict() for history in HISTORIES.values()])
    assert [text for text in texts if re.search(LOCAL, text)] == []


def test_a_change_that_would_break_a_running_rollout_is_caught(monkeypatch):
    monkeypatch.setattr(rollout_workflow, "_launch", lambda pod: workflow.sleep(1))
    history = next(each for each in HISTORIES.values() if kind(each) == "Rollout")
    with pytest.raises(workflow.NondeterminismError):
        replay(history, UnsandboxedWorkflowRunner())
