"""Lets a use case ask its caller for confirmation."""

import zlib
from typing import TYPE_CHECKING

from rollout.model.errors import Conflict

if TYPE_CHECKING:
    from rollout.model.documents.directives import Convergence
    from rollout.model.documents.rollouts import RepairPreview
    from rollout.model.documents.site import Recovery
    from rollout.model.plan import Plan

    Evidence = str | Plan | RepairPreview | list[RepairPreview] | Recovery | Convergence | None


class ConfirmationRequired(Conflict):
    """Says that a request passed its checks, but a person must agree. Nothing was changed.

    `evidence` is what they should see first. To go on, repeat the call with its flag, and with
    `if_revision=revision` where there is one, so that the answer applies only to what they saw.
    """

    def __init__(
        self,
        question: str,
        evidence: "Evidence" = None,
        revision: int | None = None,
    ) -> None:
        super().__init__(f"{evidence}\n{question}" if isinstance(evidence, str) else question)
        self.question = question
        self.evidence = evidence
        self.revision = revision


def confirm(
    question: str, evidence: "Evidence", agreed: object, ask_first: bool, if_revision: int | None
) -> None:
    """Ask the question, or check that what was `agreed` to in answering it is still the same."""
    revision = zlib.crc32(repr(agreed).encode())
    if ask_first:
        raise ConfirmationRequired(question, evidence, revision)
    if if_revision not in (None, revision):
        raise Conflict("What you confirmed has changed since you looked. Run the command again.")
