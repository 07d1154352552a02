"""Lets a use case ask its caller for confirmation."""

from typing import TYPE_CHECKING

from rollout.model.errors import Conflict

if TYPE_CHECKING:
    from rollout.model.documents.rollouts import RepairPreview
    from rollout.model.plan import Plan


class ConfirmationRequired(Conflict):
    """Says that a request passed its checks, but a person must agree. Nothing was changed.

    `evidence` is what they should see first. To go on, repeat the call with its flag, and with
    `if_revision=revision` where there is one, so that the answer applies only to what they saw.
    """

    def __init__(
        self,
        question: str,
        evidence: "str | Plan | RepairPreview | None" = None,
        revision: int | None = None,
    ) -> None:
        super().__init__(f"{evidence}\n{question}" if isinstance(evidence, str) else question)
        self.question = question
        self.evidence = evidence
        self.revision = revision
