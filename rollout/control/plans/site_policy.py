"""Combine a plan's own policy with the site's, whose windows and approvals always apply."""

from collections.abc import Collection

from rollout.model.errors import Conflict, Invalid
from rollout.model.policy import Policy


def policy_for(own: Policy | None, site: Policy, pods: Collection[str]) -> Policy:
    """Return the policy for a plan of these pods. With none of its own, it gets the site's."""
    if own is None:
        canary = site.canary.model_copy(update={"pods": [p for p in site.canary.pods if p in pods]})
        return site.model_copy(update={"canary": canary}, deep=True)
    document = own.model_dump(mode="json") | _approvals(own, site, len(pods))
    if site.windows and own.windows != site.windows:
        windows = site.model_dump(mode="json")["windows"]
        document["site_windows" if own.windows else "windows"] = windows
    return Policy.model_validate(document)


def has_own_probes(own: Policy, site: Policy) -> bool:
    """Return whether a policy would have workers run a probe that the site's policy lacks."""
    return any(probe not in site.canary.probes for probe in own.canary.probes)


def _approvals(own: Policy, site: Policy, pods: int) -> dict[str, object]:
    """Return the waves and approvals that keep the site's approvals as early as it has them.

    An approval after a first wave of every pod would be worth nothing. So if the plan's own early
    waves are larger than the site's, the site's go before them.
    """
    if not site.approve_after:
        return {}
    early = site.waves[: max(site.approve_after)]
    if len(own.canary.pods) > (most := max(early[0].of(pods), len(site.canary.pods))):
        raise Invalid(
            f"The policy's canary.pods has {len(own.canary.pods)} pods, and the site's policy "
            f"wants an approval with {most} in the first wave. Name fewer."
        )
    if all(
        ours.of(pods) <= theirs.of(pods) for ours, theirs in zip(own.waves, early, strict=False)
    ):
        return {"approve_after": sorted({*own.approve_after, *site.approve_after})}
    early = [wave for wave in early if wave.of(pods) < own.waves[-1].of(pods)]
    waves = early + [wave for wave in own.waves if not early or wave.of(pods) > early[-1].of(pods)]
    approvals = {min(number, len(waves)) for number in site.approve_after}
    for size in (own.waves[n - 1].of(pods) for n in own.approve_after if n <= len(own.waves)):
        approvals.add(max(sum(wave.of(pods) <= size for wave in waves), 1))
    return {"waves": list(map(str, waves)), "approve_after": sorted(approvals)}


def refuse_if_outdated(plan_id: str, planned: Policy, site: Policy) -> None:
    """Raise Conflict if the site has gained windows or approvals since a plan was made."""
    lacks_windows = site.windows and site.windows not in (planned.windows, planned.site_windows)
    first = min(planned.approve_after, default=None)
    # A plan may have had a wave of one pod put in front.
    lacks_approval = site.approve_after and (first is None or first > min(site.approve_after) + 1)
    if lacks_windows or lacks_approval:
        what = "windows" if lacks_windows else "approvals"
        raise Conflict(f"Plan {plan_id} is out of date: it lacks the site's {what}. Plan again.")
