"""Defines `Site`, which has an attribute for each resource."""

from typing import TYPE_CHECKING, Generic

from rollout.service.calling import Calling
from rollout.service.context import Context

if TYPE_CHECKING:
    from rollout.service.bundles import Bundles
    from rollout.service.directives import Freezes, Pins, Targets
    from rollout.service.fleet import Fleet
    from rollout.service.halt import Halt
    from rollout.service.interruptions import Interruptions
    from rollout.service.inventory import Inventory
    from rollout.service.jobs import Jobs
    from rollout.service.pages import Pages
    from rollout.service.plans import Plans
    from rollout.service.pods import Pods
    from rollout.service.rollouts import Rollouts
    from rollout.service.schedules import Schedules
    from rollout.service.system import System
    from rollout.service.tokens import Tokens


class Site(Generic[Calling]):
    """Offers one site's use cases, by resource. Each is imported on first use, to start quickly."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def inventory(self) -> "Inventory[Calling]":
        from rollout.service.inventory import Inventory

        return Inventory(self._context)

    @property
    def bundles(self) -> "Bundles[Calling]":
        from rollout.service.bundles import Bundles

        return Bundles(self._context)

    @property
    def plans(self) -> "Plans[Calling]":
        from rollout.service.plans import Plans

        return Plans(self._context)

    @property
    def rollouts(self) -> "Rollouts[Calling]":
        from rollout.service.rollouts import Rollouts

        return Rollouts(self._context)

    @property
    def targets(self) -> "Targets[Calling]":
        from rollout.service.directives import Targets

        return Targets(self._context)

    @property
    def pins(self) -> "Pins[Calling]":
        from rollout.service.directives import Pins

        return Pins(self._context)

    @property
    def freezes(self) -> "Freezes[Calling]":
        from rollout.service.directives import Freezes

        return Freezes(self._context)

    @property
    def fleet(self) -> "Fleet[Calling]":
        from rollout.service.fleet import Fleet

        return Fleet(self._context)

    @property
    def pods(self) -> "Pods[Calling]":
        from rollout.service.pods import Pods

        return Pods(self._context)

    @property
    def jobs(self) -> "Jobs[Calling]":
        from rollout.service.jobs import Jobs

        return Jobs(self._context)

    @property
    def schedules(self) -> "Schedules[Calling]":
        from rollout.service.schedules import Schedules

        return Schedules(self._context)

    @property
    def halt(self) -> "Halt[Calling]":
        from rollout.service.halt import Halt

        return Halt(self._context)

    @property
    def interruptions(self) -> "Interruptions[Calling]":
        from rollout.service.interruptions import Interruptions

        return Interruptions(self._context)

    @property
    def system(self) -> "System[Calling]":
        from rollout.service.system import System

        return System(self._context)

    @property
    def tokens(self) -> "Tokens[Calling]":
        from rollout.service.tokens import Tokens

        return Tokens(self._context)

    @property
    def pages(self) -> "Pages[Calling]":
        from rollout.service.pages import Pages

        return Pages(self._context)
