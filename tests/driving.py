"""The device procedure on its own: real activities, SQL and sockets, but no planner or gates."""

import asyncio
import io
from contextlib import redirect_stderr

from temporalio.testing import ActivityEnvironment

from rollout import logs
from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.plan import Plan
from rollout.model.states import Phase, PodStep
from rollout.runtime.connections import open_runtime
from workflows.activities.heartbeat import refuse_if_frozen
from workflows.activities.pod_phases import pod_activity
from workflows.contracts import PhaseRequest, PhaseResult


def drive_each_pod(site, *arguments, **settings):
    """Take every pod through its phases at once, and return their statuses."""
    plan = Plan.model_validate(site.plan(*arguments, **{"stage_while_running": False} | settings))
    home = Home(site.path)
    database = Database.open(home.database_url)
    with database.write() as session:
        lifecycle.start(session, plan, Clock(site.emulated.speed), Operator("test"))

    async def work(services, pod, step, phase):
        with database.write() as session:
            run = RolloutRecord(session, plan.id)
            run.step(run.pod(pod), step)
        result = PhaseResult("", phase)
        while result.next_phase:
            request = PhaseRequest(plan.id, pod, step is PodStep.OUT, result.failure)
            result = await ActivityEnvironment().run(
                pod_activity(services, Phase(result.next_phase)), request
            )
        return result.outcome

    async def drive(services, pod):
        if await work(services, pod, PodStep.PREPARING, Phase.CHECK) == PodStep.READY:
            await work(services, pod, PodStep.OUT, Phase.DRAIN)

    async def drive_all():
        async with open_runtime(home, database, refuse_if_frozen) as services:
            await asyncio.gather(*(drive(services, pod) for w in plan.waves for pod in w.pods))

    with redirect_stderr(io.StringIO()):
        logs.configure()
        asyncio.run(drive_all())
    pods = site.ok("status", plan.id)["pods"]
    with database.read() as session:
        for row in RolloutRecord(session, plan.id).pods():
            pods[row.pod]["alarm"] = row.alarm or row.lockout
    site.id = plan.id
    return pods
