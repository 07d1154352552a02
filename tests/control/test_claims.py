"""Which claimed pods get a workflow."""

import asyncio
from types import SimpleNamespace

from rollout.control.state.claims import Claim
from rollout.model.states import PodStep
from workflows.activities import reconcile
from workflows.contracts import RolloutRef


def test_a_closed_workflow_is_replaced_even_if_temporal_goes_on_listing_it(monkeypatch):
    rollout, asked = RolloutRef("r", "next"), []
    claims = [Claim(f"pod-{n}", "f", 1, PodStep.OUT, launched=True) for n in range(50)]

    async def listed(*_):
        return {rollout.pod_workflow_id(claim.pod, going_out=True) for claim in claims}

    async def is_running(_, workflow_id):
        asked.append(workflow_id)
        return not workflow_id.endswith("pod-37")

    async def is_current(*_):
        return True

    monkeypatch.setattr(reconcile, "running_workflows", listed)
    monkeypatch.setattr(reconcile, "is_running", is_running)
    runtime = SimpleNamespace(database=SimpleNamespace(run_read=is_current))
    reconciler, launched = reconcile.Reconciler(runtime, None, None), set()
    for _ in range(300):
        launched |= {pod.pod for pod in asyncio.run(reconciler._pods_to_launch(rollout, claims))}
    assert launched == {"pod-37"}
    assert len(asked) <= 300 * 5
