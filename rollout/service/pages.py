"""Renders the live page."""

from markupsafe import escape

from rollout.service.calling import Async, Calling
from rollout.service.resource import Resource, use_case
from rollout.service.rollout_records import RolloutRecords
from rollout.service.system import System


class Pages(Resource[Calling]):
    name = "pages"

    @use_case
    async def fleet(self) -> str:
        """Return the fleet's page."""
        return escape((await System[Async](self._context).status()).model_dump_json())

    @use_case
    async def rollout(self, rollout_id: str) -> str:
        """Return a rollout's page."""
        return await RolloutRecords[Async](self._context).report(rollout_id)
