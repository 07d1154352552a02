"""Checks who may loosen the site's policy, and who may pass a rollout's gates and freezes."""

from sqlalchemy.orm import Session

from rollout.control.operations.two_person import require_another_person
from rollout.model.errors import Forbidden
from rollout.model.looseness import looser_keys
from rollout.model.policy import Policy
from rollout.service.context import Context


def authorize_policy(context: Context, action: str, own: Policy, pods: int, *fine: Policy) -> None:
    """Raise Forbidden if a policy is looser than the site's, and the caller may not allow that.

    A key is no looser if one of the `fine` policies, which someone has allowed, goes as far.
    """
    if context.principal.may(f"{action}(looser)"):
        return
    keys = looser_keys(own, context.home.policy, pods)
    if keys := [key for key in keys if all(key in looser_keys(own, each, pods) for each in fine)]:
        why = f"This is looser than the site's policy in {', '.join(keys)}. "
        context.principal.authorize(f"{action}(looser)", why)


def require_second_person(session: Session, context: Context, plan_id: str, to_do: str) -> None:
    """Raise Forbidden if the site wants two people, and the caller is behind this rollout."""
    if context.home.site.approvals.two_person:
        require_another_person(session, plan_id, context.principal.name, to_do)


def authorize_override(
    session: Session, context: Context, plan_id: str, action: str, to_do: str, why: str = ""
) -> None:
    """Raise Forbidden unless the caller has the action's role, and is a second person if needed."""
    context.principal.authorize(action, why)
    require_second_person(session, context, plan_id, to_do)


def authorize_setting_aside(session: Session, context: Context, rollout_id: str) -> None:
    action = "rollouts.resume(override_gate)"
    authorize_override(session, context, rollout_id, action, "set its failed gate aside")


def may_set_aside(session: Session, context: Context, rollout_id: str) -> bool:
    """Return whether the caller may take a failure out of what the rollout's gates count."""
    try:
        authorize_setting_aside(session, context, rollout_id)
    except Forbidden:
        return False
    return True
