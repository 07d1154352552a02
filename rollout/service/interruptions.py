"""Imports and lists interruptions of training, and reports each bundle's reliability."""

from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.plans.reliability import reliability
from rollout.files.interruptions import read_interruptions
from rollout.model.documents.site import InterruptionsImported, RecordedInterruption
from rollout.model.errors import Invalid
from rollout.model.interruptions import Reliability
from rollout.model.windows import check_zone
from rollout.service.arguments import parsed, require_time_zones
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case
from rollout.telemetry import interruptions
from rollout.telemetry.suspects import suspects as rank_suspects


class Interruptions(Resource[Calling]):
    name = "interruptions"

    @use_case
    async def import_file(
        self,
        file: str | Path,
        *,
        timezone: str = "UTC",
        since: datetime | None = None,
        until: datetime | None = None,
        sheet: str | None = None,
        reason: str | None = None,
    ) -> InterruptionsImported:
        """Load a table or JSON Lines, either completely or not at all.

        `timezone` applies to times with no offset. `since` and `until` give the period covered.
        """
        context, path, now = self._context, Path(file), utc_now()
        zone = ZoneInfo(parsed("--timezone", timezone, check_zone))
        _check_period(since, until)
        places = await context.read(interruptions.places_by_any_name)
        found, warnings = await context.run(read_interruptions, path, places, zone, now, sheet)
        times = [*(each.time for each in found), *filter(None, (since, until and min(until, now)))]

        def store(session: Session) -> int:
            added = interruptions.add_interruptions(session, found, "import")
            if times:
                interruptions.add_coverage(session, "import", min(times), max(times))
            context.operator(reason).record(session, "interruptions import", path.name)
            return added

        added = await context.write(store)
        await context.wake_all()
        return InterruptionsImported(imported=added, known=len(found) - added, warnings=warnings)

    @use_case
    async def reliability(
        self, *, since: datetime | None = None, until: datetime | None = None, suspects: int = 0
    ) -> Reliability:
        """Return the rate of interruptions on each bundle, and the goodput in each rollout.

        It also lists this many `suspects`: the trays with the most recent faults at `until`.
        """
        context = self._context
        _check_period(since, until)
        if suspects < 0:
            raise Invalid(f"--suspects {suspects}: give the number of trays to list, such as 20.")
        report = await context.read(reliability, since, until, context.home.clock)
        if suspects:
            at = min(until or utc_now(), utc_now()).astimezone(UTC)
            report.suspects = (await context.read(rank_suspects, at))[:suspects]
        return report

    @use_case
    async def list(self, *, since: datetime | None = None) -> list[RecordedInterruption]:
        """Return the interruptions on record, oldest first."""
        _check_period(since, None)
        return await self._context.read(interruptions.list_interruptions, since)


def _check_period(since: datetime | None, until: datetime | None) -> None:
    require_time_zones(since=since, until=until)
    if since and since > (until or utc_now()):
        end = "--until" if until else "now"
        raise Invalid(f"--since {since.isoformat(timespec='seconds')} is after {end}. Check them.")
