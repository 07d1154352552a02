import pytest

from rollout.devices.drivers.tasks import is_running, outcome_of, task_in
from rollout.devices.errors import (
    BadPackageError,
    DeviceError,
    NeedsResetError,
    SiteError,
    TryAgainError,
)
from rollout.devices.transport.http import Reply


def task(state, *messages, status="OK"):
    return {"TaskState": state, "TaskStatus": status, "Messages": list(messages)}


def said(message_id, *arguments, severity="OK"):
    return {"MessageId": message_id, "MessageArgs": list(arguments), "MessageSeverity": severity}


def detected(reason):
    return said("ResourceEvent.1.0.ResourceErrorsDetected", "GPU_0", reason, severity="Warning")


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (task("Completed", said("NvidiaUpdate.1.0.DebugTokenEraseFailed")), type(None)),
        (task("Completed", detected("No Matching Devices"), status="Critical"), BadPackageError),
        (task("Completed", said("Update.1.3.NoTargetsDetermined")), BadPackageError),
        (task("Completed", status="Critical"), NeedsResetError),
        (task("Completed", said("Update.1.1.ApplyFailed")), DeviceError),
        (task("Completed", said("Update.1.3.UpdateSkippedVersionTooLow")), SiteError),
        (task("Cancelled"), TryAgainError),
        (task("Exception", detected("ERoT is busy")), TryAgainError),
        (task("Exception", detected("Transfer timed out")), TryAgainError),
        (task("Exception", detected("SKU mismatch")), BadPackageError),
        (task("Exception", detected("Write Protect Enabled")), DeviceError),
        ({"TaskState": "Exception", "Messages": "junk"}, DeviceError),
    ],
)
def test_what_an_ended_task_means(body, error):
    assert type(outcome_of(body).error) is error


def test_a_failed_task_may_have_armed_other_parts():
    failure = detected("Write Protect Enabled")
    assert not outcome_of(task("Exception", failure)).may_have_written
    written = said("Update.1.0.UpdateSuccessful")
    assert outcome_of(task("Exception", written, failure)).may_have_written


def test_a_state_that_we_dont_know_may_still_be_writing():
    assert all(is_running({"TaskState": state}) for state in ("New", "Cancelling", "Odd", None))


@pytest.mark.parametrize(
    "reply",
    [
        Reply({"@odata.id": "/redfish/v1/TaskService/Tasks/7"}, "/redfish/v1/Elsewhere"),
        Reply({}, "/redfish/v1/TaskService/Tasks/7/Monitor"),
        Reply({"Messages": [{"MessageArgs": ["/redfish/v1/TaskService/Tasks/7"]}]}, None),
    ],
)
def test_the_task_is_found_wherever_the_reply_has_it(reply):
    assert task_in(reply, "/redfish/v1/TaskService/Tasks").uri == "/redfish/v1/TaskService/Tasks/7"
