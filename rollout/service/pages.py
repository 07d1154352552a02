"""Renders the live pages."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case
from rollout.service.shared_reads import SharedReads

if TYPE_CHECKING:
    from rollout.report.html.live import View

# Many open tabs cost one read. Each caller's role and fabrics are checked before they get here.
_VIEWS: SharedReads["View"] = SharedReads()


class Pages(Resource[Calling]):
    name = "pages"

    @use_case
    async def fleet(self) -> str:
        """Return the fleet's page. Its data may be a few seconds old, and it says how old."""
        from rollout.service.page_views import draw_fleet  # which loads the planner

        return await self._page(draw_fleet)

    @use_case
    async def rollout(self, rollout_id: str) -> str:
        """Return a rollout's page. Its data may be a few seconds old, and it says how old."""
        from rollout.service.page_views import draw_rollout

        return await self._page(draw_rollout, rollout_id)

    async def _page(self, draw: Callable[..., "View"], *subject: str) -> str:
        from rollout.report.html.live import framed

        context = self._context
        home, database = context.home, context.database
        key = (home.path, database.engine.url, draw, subject)
        view = await _VIEWS.get(key, lambda: draw(home, database, *subject))
        return framed(view.value, context.principal.name, view.began_at, view.seconds_old)
