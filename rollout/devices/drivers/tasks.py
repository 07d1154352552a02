"""Interpret Redfish update tasks and refused uploads.

A task's word never counts as success. Only a version read back from the device does.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus

from rollout.devices.errors import (
    BadPackageError,
    BusyError,
    DeviceError,
    NeedsResetError,
    RefusedError,
    SiteError,
    TryAgainError,
    UnsupportedDeviceError,
)
from rollout.devices.transport.http import Reply, Resource, message_id, objects_at, quote, text_at
from rollout.model.progress import TaskRef

# Any other state, even one that we don't know, may still be writing.
_ENDED = {"Completed", "Cancelled", "Exception", "Interrupted", "Killed"}
_FAILURES = {
    "TransferFailed",
    "VerificationFailed",
    "ApplyFailed",
    "ActivateFailed",
    "ResourceErrorsDetected",
    "UpdateSkippedVersionTooLow",
}
_MATCHES_NOTHING = {"NoTargetsDetermined", "UpdateNotApplicable"}
_WRITTEN = {"UpdateSuccessful", "AwaitToActivate"}
UNKNOWN_PARAMETER = {"PropertyUnknown", "ActionParameterUnknown", "ActionParameterNotSupported"}
_NOT_UNDERSTOOD = UNKNOWN_PARAMETER | {
    "ActionNotSupported",
    "ActionParameterMissing",
    "ActionParameterValueFormatError",
    "ActionParameterValueNotInList",
    "InvalidObject",
    "PropertyMissing",
    "PropertyValueFormatError",
    "PropertyValueNotInList",
}
_NO_SUCH_REQUEST = (
    HTTPStatus.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
)

# Reason texts of NVIDIA's PLDM updater, in lower case.
_OLDER, _BELOW_FLOOR = "comparison stamp is lower", "security version check failed"
_BAD_PACKAGE = (
    "no matching devices",
    "invalid fw package",
    "sku mismatch",
    _BELOW_FLOOR,
    "authentication",
    "revoked",
)
_TRANSIENT = (
    "erot is busy",
    "already in update mode",
    "timed out",
    "spi access error",
    "grant on hold",
)


@dataclass(frozen=True)
class Outcome:
    error: DeviceError | None
    may_have_written: bool


def ref_of(task: Resource) -> TaskRef:
    return TaskRef(uri=task["@odata.id"], started=text_at(task, "StartTime"))


def is_same(ref: TaskRef, other: TaskRef) -> bool:
    """Return whether two references name one task. Task numbers are reused after a restart."""
    return ref.uri == other.uri and (not ref.started or ref.started == other.started)


def among(ref: TaskRef, refs: Iterable[TaskRef]) -> bool:
    return any(is_same(known, ref) for known in refs)


def is_task(task: Resource) -> bool:
    """Return whether this is a real task, rather than a stand-in such as a running flint."""
    return "/" in task["@odata.id"]


def is_running(task: Resource) -> bool:
    return text_at(task, "TaskState") not in _ENDED


def task_in(reply: Reply, tasks: str | None) -> TaskRef | None:
    """Find the task that an upload's reply names. `tasks` is the URI of the task collection.

    The body is searched first, because a task forwarded to the HMC has no Location. A task monitor
    is of no use, since it answers 204 even after a failure.
    """
    own = text_at(reply.body, "@odata.id")
    arguments = [a for m in objects_at(reply.body, "Messages")[:1] for a in _arguments(m)[:1]]
    for link in filter(None, (own, reply.location, *arguments)):
        is_listed = tasks and f"{tasks.rstrip('/')}/" in link
        if is_listed or (link == own and "TaskState" in reply.body and "Monitor" not in link):
            return TaskRef(
                uri=link.removesuffix("/Monitor"), started=text_at(reply.body, "StartTime")
            )
    return None


def outcome_of(task: Resource, is_forced: bool = False) -> Outcome:
    """Decide from a finished task's messages whether it failed, and whether it wrote anything.

    The state is not enough: `Completed` can hide a failure, and `Exception` can hide written parts.
    """
    messages = objects_at(task, "Messages")
    ids = {message_id(message) for message in messages}
    complaints = [
        message
        for message in messages
        if message_id(message) in _FAILURES | _MATCHES_NOTHING
        or "Critical" in (message.get("Severity"), message.get("MessageSeverity"))
    ]
    state, status = text_at(task, "TaskState"), text_at(task, "TaskStatus")
    if state == "Completed" and status != "Critical" and not complaints:
        return Outcome(None, may_have_written=True)

    complaints.sort(key=lambda message: message_id(message) != "ResourceErrorsDetected")
    said = "; ".join(dict.fromkeys(map(_words, complaints)))
    reason = quote(f"its update ended {state}/{status}" + (f": {said}" if said else ""))
    wrote = bool(ids & _WRITTEN)
    # Firmware that is refused for its age may be perfectly good, so these two blame no bundle.
    if "UpdateSkippedVersionTooLow" in ids or _OLDER in said.lower():
        hint = "It runs later firmware. Add a bundle of that, so that `plan` can show the downgrade"
        return Outcome(SiteError(reason if is_forced else f"{reason}. {hint}"), wrote)
    if is_forced and _BELOW_FLOOR in said.lower():
        return Outcome(UnsupportedDeviceError(f"{reason}. It is below a security floor"), wrote)
    if ids & _MATCHES_NOTHING or any(text in said.lower() for text in _BAD_PACKAGE):
        return Outcome(BadPackageError(reason), wrote)
    if state in ("Cancelled", "Interrupted") or any(text in said.lower() for text in _TRANSIENT):
        return Outcome(TryAgainError(reason), wrote)
    if state == "Completed" and not complaints:
        return Outcome(NeedsResetError(reason), may_have_written=True)
    # A failure that gives no reason may have written anything.
    return Outcome(DeviceError(reason), wrote or not complaints)


def classify_refusal(error: DeviceError) -> DeviceError:
    """Convert a refused upload into the error that says what to do about it."""
    if not isinstance(error, RefusedError):
        return error
    if "UpdateInProgress" in error.message_ids or error.status == HTTPStatus.CONFLICT:
        return BusyError(str(error))
    if "InsufficientStorage" in error.message_ids:
        return NeedsResetError(str(error))
    if error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return BadPackageError(str(error))
    return as_unsupported(error) or error


def as_unsupported(error: RefusedError) -> UnsupportedDeviceError | None:
    """Return an error if the device didn't understand the request, so that a retry is pointless."""
    if error.status in _NO_SUCH_REQUEST or error.message_ids & _NOT_UNDERSTOOD:
        return UnsupportedDeviceError(f"{error}. Its dialect or its profile doesn't fit it")
    return None


def _arguments(message: Resource) -> list[str]:
    arguments = message.get("MessageArgs")
    return [str(argument) for argument in arguments] if isinstance(arguments, list) else []


def _words(message: Resource) -> str:
    arguments = _arguments(message)
    if message_id(message) == "ResourceErrorsDetected" and arguments:
        return ": ".join(arguments)
    return text_at(message, "Message") or " ".join([message_id(message), *arguments])
