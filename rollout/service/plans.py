"""Makes plans. Nothing here touches a device or needs Temporal."""

from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ConfigDict
from sqlalchemy.orm import Session

from rollout.control.plans import plans
from rollout.control.plans.site_policy import has_own_probes, policy_for
from rollout.control.plans.switches import choose_switches
from rollout.files.jobs import read_jobs
from rollout.inventory.bundles import find_bundle
from rollout.inventory.devices import gpus_of_pods, pods_of_nodes
from rollout.inventory.platforms import store_platforms
from rollout.inventory.selectors import select_devices
from rollout.model.documents.rollouts import Capacity
from rollout.model.errors import Invalid, NotFound, suggest
from rollout.model.events import Event
from rollout.model.jobs import Snapshot
from rollout.model.plan import Plan
from rollout.model.policy import Policy
from rollout.model.values import CountOrShare
from rollout.planning.forecast.sizing import pods_for
from rollout.planning.plan import make_plan
from rollout.service.arguments import parsed
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case
from rollout.service.safeguards import authorize_policy


class PlanSpec(BaseModel):
    """Says what to plan."""

    model_config = ConfigDict(extra="forbid")

    bundle: str
    policy: Policy | None = None  # by default, the site's
    select: list[str] = []  # such as "fabric=hall-a"; none selects every pod
    compare: bool = False  # also forecast other strategies
    mtbi: float | None = None  # GPU-hours between interruptions; by default, the site's record


class Plans(Resource[Calling]):
    name = "plans"

    @use_case
    async def create(
        self,
        spec: PlanSpec,
        *,
        jobs_file: str | Path | None = None,
        on_timeline: Callable[[list[Event]], None] | None = None,
        reason: str | None = None,
    ) -> Plan:
        """Make a plan with its forecast, and store it.

        `jobs_file` replaces the scheduler's view, for a what-if. `on_timeline` is given the events
        of one draw of the forecast, before the plan is stored.
        """
        context, home = self._context, self._context.home
        if spec.mtbi is not None and not 1 <= spec.mtbi <= 1e12:
            raise Invalid(
                f"--mtbi {spec.mtbi:g}: give the GPU-hours between interruptions, such as 50000."
            )
        site_policy = home.policy
        if spec.policy and has_own_probes(spec.policy, site_policy):
            context.principal.authorize("plans.create(probes)")
        await context.read(find_bundle, spec.bundle)
        chosen = await context.read(select_devices, spec.select)
        policy = policy_for(spec.policy, site_policy, chosen.pods)
        if jobs_file:
            snapshot = await context.read(_snapshot_from_file, Path(jobs_file))
        else:
            snapshot = await context.snapshot(", or plan with --jobs")
        switches = await context.read(choose_switches, spec.bundle, chosen)
        request = await context.read(
            plans.gather,
            spec.bundle,
            policy,
            chosen.pods,
            snapshot,
            home,
            only=chosen.devices,
            switches=switches,
        )
        if spec.mtbi:
            request.mtbi, request.mtbi_source = spec.mtbi, "given"
        if spec.policy:
            authorize_policy(context, "plans.create", policy, len(request.pods_to_upgrade))
        plan, timeline = await context.run(make_plan, plans.new_plan_id(), request, spec.compare)
        if on_timeline:
            on_timeline(timeline)

        def store(session: Session) -> None:
            store_platforms(session, home.platforms)
            plans.store_plan(session, plan, request.policy, context.operator(reason))

        await context.write(store)
        return plan

    @use_case
    async def get(self, plan_id: str) -> Plan:
        """Return a stored plan."""
        return await self._context.read(plans.find_plan, plan_id)

    @use_case
    async def capacity(
        self, active_gpus: int, *, platform: str = "clemente", spare_pods: str = "2%"
    ) -> Capacity:
        """Work out how many pods it takes to keep this many GPUs training."""
        platforms = self._context.home.platforms
        if platform not in platforms:
            hint = suggest(platform, platforms)
            raise NotFound(f"--platform {platform}: unknown platform. {hint}")
        if not 1 <= active_gpus <= 10**9:
            raise Invalid(f"--active-gpus {active_gpus}: give from 1 to 1,000,000,000.")
        profile = platforms[platform]
        share = parsed("--spare-pods", spare_pods, CountOrShare.parse)
        active, spare = pods_for(active_gpus, profile, share)
        pods = active + spare
        return Capacity(
            pods=pods,
            gpus=pods * profile.gpus,
            active_pods=active,
            spare_pods=spare,
            megawatts=round(pods * profile.megawatts, 2),
            pod_gpus=profile.gpus,
            pod_gpus_training=profile.gpus_needed,
        )


def _snapshot_from_file(session: Session, file: Path) -> Snapshot:
    return Snapshot.of(read_jobs(file, gpus_of_pods(session), pods_of_nodes(session)))
