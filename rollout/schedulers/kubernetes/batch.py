"""Work out what Kubernetes's Job controller does with a Job's pods."""

from rollout.schedulers.kubernetes.api import Object

# This is Kubernetes's default for a Job.
_DEFAULT_BACKOFF_LIMIT = 6
# A container that an eviction kills exits with one of these, for SIGTERM or SIGKILL.
_KILLED = (143, 137)


def _action_on_eviction(job: Object, exit_code: int) -> str:
    """Return the action of the first rule in a Job's failure policy that an evicted pod meets."""
    for rule in (job["spec"].get("podFailurePolicy") or {}).get("rules") or ():
        codes = rule.get("onExitCodes")
        if (codes and (exit_code in codes["values"]) == (codes["operator"] == "In")) or any(
            each["type"] == "DisruptionTarget" and each.get("status", "True") == "True"
            for each in rule.get("onPodConditions") or ()
        ):
            return str(rule["action"])
    return "Count"


def ignores_disruption(job: Object) -> bool:
    """Return whether a Job's own failure policy says that being disrupted is no failure."""
    rules = (job["spec"].get("podFailurePolicy") or {}).get("rules") or ()
    return all(_action_on_eviction(job, code) == "Ignore" for code in _KILLED) and any(
        each["type"] == "DisruptionTarget"
        for rule in rules
        if rule["action"] == "Ignore"
        for each in rule.get("onPodConditions") or ()
    )


def survives_eviction(job: Object) -> bool:
    """Return whether a Job would carry on, rather than fail, if all its pods were killed."""
    spec, status = job["spec"], job.get("status", {})
    retries = spec.get("backoffLimit", _DEFAULT_BACKOFF_LIMIT) - status.get("failed", 0)
    has_retries = "backoffLimitPerIndex" not in spec and retries >= max(status.get("active", 0), 1)
    harmless = ("Ignore", "Count") if has_retries else ("Ignore",)
    return all(_action_on_eviction(job, code) in harmless for code in _KILLED)


def pods_wanted(job: Object) -> int:
    """Return how many pods a Job runs at once."""
    spec, done = job["spec"], job.get("status", {}).get("succeeded", 0)
    return int(min(spec["parallelism"], spec.get("completions", spec["parallelism"]) - done))
