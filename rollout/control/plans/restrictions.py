"""Apply the pins to a plan, and warn of a halt or a freeze that would hold it up."""

from sqlalchemy.orm import Session

from rollout.control.state.halts import halt_in_force
from rollout.inventory.directives import list_freezes, pinned_pods
from rollout.model.text import count
from rollout.planning.forecast.request import Request


def apply_restrictions(session: Session, request: Request) -> None:
    """Mark the request's pinned pods as unfit, and add the warnings."""
    wanted = set(request.pods_to_upgrade)
    request.unfit |= {pod: why for pod, why in pinned_pods(session).items() if pod in wanted}
    if halted := halt_in_force(session):
        request.warnings.append(
            f"Everything is {halted}. This plan does nothing until `rollout halt --lift`."
        )
    for freeze in list_freezes(session):
        if pods := wanted.intersection(freeze.pods) - request.unfit.keys():
            request.warnings.append(
                f"The freeze {freeze.name} covers {count(len(pods), 'pod')} of this plan from "
                f"{freeze.starts_at:%Y-%m-%d %H:%M} to {freeze.until:%Y-%m-%d %H:%M} UTC. The "
                "forecast leaves out any wait for it."
            )
