"""Lists the HTTP API's routes. The role that each needs is in `service/roles.py`."""

from dataclasses import dataclass

STREAM = "application/x-ndjson"  # accepting this gets a call's progress, and then its result
UPLOAD_PATH = "/v1/files/{sha256}"


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    action: str  # the use case
    key: str | None = None  # that holds its result, if that is a list or text

    @property
    def only_reads(self) -> bool:
        return self.method == "GET"


ROUTES = (
    Route("GET", "/v1/status", "system.status"),
    Route("GET", "/v1/log", "system.log", "commands"),
    Route("GET", "/v1/names", "system.names", "names"),
    Route("POST", "/v1/doctor", "system.doctor"),
    Route("POST", "/v1/recover", "system.recover"),
    Route("POST", "/v1/halt", "halt.place"),
    Route("POST", "/v1/halt/lift", "halt.lift"),
    Route("GET", "/v1/inventory", "inventory.list", "devices"),
    Route("GET", "/v1/inventory/export", "inventory.export", "devices"),
    Route("GET", "/v1/inventory/as-of", "inventory.as_of", "devices"),
    Route("GET", "/v1/inventory/drift", "inventory.drift"),
    Route("GET", "/v1/inventory/versions", "inventory.versions"),
    Route("POST", "/v1/inventory/import", "inventory.import_file"),
    Route("POST", "/v1/inventory/scan", "inventory.scan"),
    Route("POST", "/v1/inventory/probe", "inventory.probe"),
    Route("POST", "/v1/inventory/retire", "inventory.retire"),
    Route("GET", "/v1/devices/{device}/history", "inventory.history", "history"),
    Route("POST", "/v1/devices/{device}/exclude", "inventory.exclude"),
    Route("POST", "/v1/devices/{device}/include", "inventory.include"),
    Route("POST", "/v1/devices/{device}/replace", "inventory.replace"),
    Route("POST", "/v1/devices/{device}/repair", "pods.repair"),
    Route("POST", "/v1/repairs", "pods.repair_many", "repairs"),
    Route("GET", "/v1/bundles", "bundles.list", "bundles"),
    Route("POST", "/v1/bundles", "bundles.add"),
    Route("GET", "/v1/bundles/{name}", "bundles.get"),
    Route("POST", "/v1/bundles/{name}/promote", "bundles.promote"),
    Route("POST", "/v1/bundles/{name}/ban", "bundles.ban"),
    Route("POST", "/v1/bundles/{name}/lift-ban", "bundles.lift_ban"),
    Route("POST", "/v1/bundles/{name}/remove", "bundles.remove"),
    Route("POST", "/v1/plans", "plans.create"),
    Route("GET", "/v1/plans/{plan_id}", "plans.get"),
    Route("GET", "/v1/plans/{plan_id}/report", "rollouts.report", "html"),
    Route("GET", "/v1/capacity", "plans.capacity"),
    Route("GET", "/v1/rollouts", "rollouts.list", "rollouts"),
    Route("POST", "/v1/rollouts", "rollouts.start"),
    Route("GET", "/v1/rollouts/{rollout_id}", "rollouts.status"),
    Route("GET", "/v1/rollouts/{rollout_id}/wait", "rollouts.wait"),
    Route("GET", "/v1/rollouts/{rollout_id}/events", "rollouts.events", "events"),
    Route("GET", "/v1/rollouts/{rollout_id}/audit", "rollouts.audit"),
    Route("GET", "/v1/rollouts/{rollout_id}/outputs", "rollouts.outputs", "outputs"),
    Route("GET", "/v1/rollouts/{rollout_id}/pods/{pod}", "rollouts.pod", "attempts"),
    Route("POST", "/v1/rollouts/{rollout_id}/pause", "rollouts.pause"),
    Route("POST", "/v1/rollouts/{rollout_id}/resume", "rollouts.resume"),
    Route("POST", "/v1/rollouts/{rollout_id}/approve", "rollouts.approve"),
    Route("POST", "/v1/rollouts/{rollout_id}/abort", "rollouts.abort"),
    Route("POST", "/v1/rollouts/{rollout_id}/rollback", "rollouts.rollback"),
    Route("GET", "/v1/holds", "pods.holds", "holds"),
    Route("POST", "/v1/pods/{pod}/retry", "pods.retry"),
    Route("POST", "/v1/pods/{pod}/skip", "pods.skip"),
    Route("POST", "/v1/pods/{pod}/verify", "pods.verify"),
    Route("POST", "/v1/pods/{pod}/handoff", "pods.handoff"),
    Route("GET", "/v1/targets", "targets.list", "targets"),
    Route("POST", "/v1/targets", "targets.set"),
    Route("POST", "/v1/targets/clear", "targets.clear", "targets"),
    Route("GET", "/v1/pins", "pins.list", "pins"),
    Route("POST", "/v1/pins", "pins.add"),
    Route("POST", "/v1/pins/lift", "pins.lift", "pins"),
    Route("GET", "/v1/freezes", "freezes.list", "freezes"),
    Route("POST", "/v1/freezes", "freezes.add"),
    Route("POST", "/v1/freezes/{name}/lift", "freezes.lift", "freezes"),
    Route("GET", "/v1/converge", "fleet.preview"),
    Route("POST", "/v1/converge", "fleet.converge"),
    Route("GET", "/v1/jobs", "jobs.list", "jobs"),
    Route("POST", "/v1/jobs/{job}/allow", "jobs.allow"),
    Route("POST", "/v1/jobs/{job}/disallow", "jobs.disallow"),
    Route("POST", "/v1/jobs/{job}/ready", "jobs.ready"),
    Route("POST", "/v1/jobs/{job}/not-ready", "jobs.not_ready"),
    Route("GET", "/v1/schedules", "schedules.list", "schedules"),
    Route("POST", "/v1/schedules", "schedules.create"),
    Route("GET", "/v1/schedules/{name}", "schedules.get"),
    Route("POST", "/v1/schedules/{name}/pause", "schedules.pause"),
    Route("POST", "/v1/schedules/{name}/resume", "schedules.resume"),
    Route("POST", "/v1/schedules/{name}/trigger", "schedules.trigger"),
    Route("POST", "/v1/schedules/{name}/delete", "schedules.delete"),
    Route("GET", "/v1/interruptions", "interruptions.list", "interruptions"),
    Route("POST", "/v1/interruptions", "interruptions.import_file"),
    Route("GET", "/v1/reliability", "interruptions.reliability"),
    Route("GET", "/v1/tokens", "tokens.list", "tokens"),
    Route("POST", "/v1/tokens", "tokens.create"),
    Route("POST", "/v1/tokens/{name}/revoke", "tokens.revoke"),
)
ROUTE_OF = {route.action: route for route in ROUTES}

# These must say which revision the caller saw, so that a repeat can't pass a later gate.
NEED_A_REVISION = frozenset({"rollouts.resume", "rollouts.approve"})
# No limit on requests holds these up, and they need no write lock.
URGENT = frozenset({"halt.place", "rollouts.pause"})
