"""Writes the message that a webhook sends for an event."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from rollout.model.text import printable, some

# A reason may quote a device at any length, so it is cut to keep a chat message readable.
_LONGEST = 3000


def notice_text(rollout: str, bundle: str, event: str, details: Mapping[str, Any]) -> str:
    match event:
        case "gate":
            what = f"has the verdict {details['verdict']} at the gate of wave {details['wave']}"
        case "pod_quarantined":
            what = f"has quarantined {details['pod']}"
        case "switch_quarantined":
            what = f"has left the switch {details['switch']} out of service"
        case "switch_blocked":
            what = f"can't upgrade the switch {details['switch']}"
        case "ended":
            what = f"has ended ({details['state']})"
        case "stalled":
            what = "has nothing driving it"
        case "site_fault":
            what = "admits nothing until a fault at the site clears"
        case "site_fault_cleared":
            what = "goes on, since this fault at the site has cleared"
        case "job_wanted":
            what = _wants(details)
        case "job_ended":
            what = f"has ended the job {details['job']}"
        case _:
            what = "is paused"
    why = f": {details['reason']}" if details.get("reason") else ""
    return printable(f"Rollout {rollout} of {bundle} {what}{why}")[:_LONGEST]


def _wants(details: Mapping[str, Any]) -> str:
    whose = f" of {details['owner']}" if details["owner"] else ""
    ends = ""
    if details["deadline"]:
        deadline = datetime.fromisoformat(details["deadline"])
        ends = f", and may end it from {deadline:%Y-%m-%d %H:%M} UTC"
    return (
        f"wants {some(details['pods'])} from the job {details['job']}{whose}{ends}. "
        f"To let it have them now, run: {details['command']}"
    )


def slack_message(text: str) -> dict[str, Any]:
    """Return a Slack payload, escaped so that a device's text can't become a link or a mention."""
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return {"text": escaped, "mrkdwn": False, "unfurl_links": False}
