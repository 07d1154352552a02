"""Asks the operator for the confirmations that the service requires."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import typer

from rollout.cli import common
from rollout.model.errors import InputError
from rollout.service.confirmation import ConfirmationRequired

if TYPE_CHECKING:
    from rollout.model.documents.rollouts import RepairPreview
    from rollout.model.plan import Plan

T = TypeVar("T")


def ask_first(call: Callable[..., T], yes: bool, shows_evidence: bool = False) -> T:
    """Make a call once the operator has agreed to it, or at once with --yes.

    With `shows_evidence`, what the call would do is shown even with --yes.
    """
    try:
        return call(ask_first=shows_evidence or not yes)
    except ConfirmationRequired as asked:
        _show_evidence(asked)
        if not yes:
            _ask(asked.question)
        return call() if asked.revision is None else call(if_revision=asked.revision)


def ask_about_gate(call: Callable[..., T], yes: bool) -> T:
    """Make a call, and ask the operator first if it would override a gate."""
    try:
        return call()
    except ConfirmationRequired as asked:
        if not yes:
            _show_evidence(asked)
            _ask(asked.question)
        return call(override_gate=True, if_revision=asked.revision)


def show_plan(plan: "Plan") -> None:
    from rollout.report.plan import plan_view

    common.show(plan_view(plan), stderr=True)
    common.show("", stderr=True)


def show_repair(repair: "RepairPreview") -> None:
    from rollout.report.plan import repair_view

    common.show(repair_view(repair), stderr=True)


def _show_evidence(asked: ConfirmationRequired) -> None:
    from rollout.model.documents.directives import Convergence
    from rollout.model.documents.site import Recovery
    from rollout.model.plan import Plan
    from rollout.report.directives import convergence_view
    from rollout.report.recovery import recovery_view

    if isinstance(asked.evidence, str):
        common.show(asked.evidence, stderr=True)
    elif isinstance(asked.evidence, Plan):
        show_plan(asked.evidence)
    elif isinstance(asked.evidence, Recovery):
        common.show(recovery_view(asked.evidence), stderr=True)
    elif isinstance(asked.evidence, Convergence):
        common.show(convergence_view(asked.evidence), stderr=True)
    elif isinstance(asked.evidence, list):
        for repair in asked.evidence:
            show_repair(repair)
    elif asked.evidence:
        show_repair(asked.evidence)


def _ask(question: str) -> None:
    """Ask a question, and exit unless the answer is yes. It uses stderr, to keep stdout clean."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print(file=sys.stderr)
        raise InputError("There was nobody to answer. Pass --yes to go ahead without being asked.")
    if answer.strip().lower() not in ("y", "yes"):
        common.show("Nothing was changed.", stderr=True)
        raise typer.Exit(common.ExitCode.FAILED)
