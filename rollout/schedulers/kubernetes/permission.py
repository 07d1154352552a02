"""Decide what we may do to a workload, from its own words, the site's rules and any override."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rollout.model.jobs import Moving, SchedulerContext
from rollout.model.rules import MatchedRule, Rule, first_match
from rollout.model.terms import Terms
from rollout.schedulers.kubernetes.api import Object, annotations, labels, meets
from rollout.schedulers.kubernetes.batch import ignores_disruption
from rollout.schedulers.kubernetes.kinds import JOB
from rollout.schedulers.kubernetes.workloads import Part, Workload

MOVABLE = "rollout/movable"
ROLE_FILE = "examples/kubernetes-rbac.yaml"

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_PREEMPTABLE = "volcano.sh/preemptable"  # an annotation or a label
# What jobs already say to other tools, each with the one value that is not a refusal.
_CONVENTIONS = {
    _SAFE_TO_EVICT: "true",
    _PREEMPTABLE: "true",
    "karpenter.sh/do-not-disrupt": "false",
}
_QUEUES = (
    "kueue.x-k8s.io/queue-name",
    "kai.scheduler/queue",
    "scheduling.volcano.sh/queue-name",
    "volcano.sh/queue-name",
)


@dataclass(frozen=True)
class Policy:
    """This holds everything outside a workload that bears on what we may do to it."""

    rules: Sequence[Rule]
    context: SchedulerContext
    namespaces: Mapping[str, dict[str, str]]  # their annotations
    budgets: list[Object]

    @property
    def moves(self) -> Mapping[tuple[str, str], Moving]:
        return self.context.moves


class Permission:
    """This says whether one workload may be moved or ended, and on what terms.

    An override wins over the workload's own words, and those win over any rule.
    """

    def __init__(self, workload: Workload, policy: Policy) -> None:
        self._workload, self._policy = workload, policy
        self._namespace_notes = policy.namespaces.get(workload.namespace, {})

    @cached_property
    def _notes(self) -> dict[str, str]:
        """Return its annotations, with its namespace's as defaults."""
        return self._namespace_notes | next(map(_words, self._workload.main_parts), {})

    @cached_property
    def rule(self) -> MatchedRule | None:
        if not self._policy.rules:
            return None
        workload = self._workload
        # A label that only some of its pods have, such as a rank, doesn't describe the job.
        each = [labels(part.pod).items() for part in workload.main_parts]
        have = dict(set.intersection(*map(set, each))) if each else {}
        for owner in workload.chain:
            have |= labels(owner.item)
        facts = {"namespace": workload.namespace, "kind": workload.chain[-1].kind.name}
        queues = [*map((self._notes | have).get, _QUEUES)]
        queues += [workload.queued.item["spec"].get("queueName")] if workload.queued else []
        if queue := next(filter(None, queues), None):
            facts["queue"] = queue
        return first_match(self._policy.rules, facts, have)

    @cached_property
    def _own_refusal(self) -> str | None:
        parts = self._workload.parts or self._workload.templates
        return next(filter(None, map(_refusal, parts)), None)

    @cached_property
    def refusal(self) -> str | None:
        """Say how it refuses to be disturbed, in words that follow "a job which"."""
        if self._own_refusal:
            return f"refuses, with {self._own_refusal}"
        said = self._namespace_notes.get(MOVABLE, "true")
        if said.lower() != "true" and self._notes[MOVABLE].lower() != "true":
            return f"is in a namespace that refuses, with {_quoted(MOVABLE, said)}"
        return None

    @property
    def refuses_eviction(self) -> bool:
        """Return whether its pods must stay, even though they use no GPU."""
        return bool(self._own_refusal) and not self._override

    @cached_property
    def _consents(self) -> bool:
        parts = self._workload.main_parts
        is_opted_in = self._namespace_notes.get(MOVABLE, "").lower() == "true"
        return is_opted_in or (bool(parts) and all(map(_consent, parts)))

    @cached_property
    def _own_terms(self) -> Terms | str:
        """Return the terms in its annotations, filled in from its rule, or what is wrong."""
        keys = ("group", "min_replicas", "restart")
        words = {key: self._notes.get(f"rollout/{key.replace('_', '-')}") for key in keys}
        try:
            own = Terms.of({key: value for key, value in words.items() if value})
        except ValueError as error:
            return f"has an annotation whose {error}"
        if not words["restart"] and self.rule and self.rule.rule.restart is not None:
            own.restart = self.rule.rule.restart
        return own

    @cached_property
    def _override(self) -> Terms | None:
        workload, context = self._workload, self._policy.context
        if not context.overrides:
            return None
        names = [workload.replica, self._notes.get("rollout/group")]
        names += [part.former_name for part in workload.main_parts]
        own = self._own_terms if isinstance(self._own_terms, Terms) else None
        jobs = [f"{workload.namespace}/{name}" for name in names if name]
        return context.terms_of(own, workload.head.uid, jobs)

    @cached_property
    def _terms(self) -> Terms | str:
        """Return its terms for being moved, or the reason why it has none."""
        if found := self._override or self.refusal:
            return found
        if self._consents or (self.rule and self.rule.terms):
            return self._own_terms
        if self.rule:
            return f"has no `{MOVABLE}` annotation, and whose rule doesn't make it movable"
        return f"has no `{MOVABLE}` annotation"

    @property
    def terms(self) -> Terms | None:
        return self._terms if isinstance(self._terms, Terms) else None

    @cached_property
    def job(self) -> str:
        """Return its job's name. A stopped replica keeps that even if its annotations change."""
        workload, group = self._workload, self.terms and self.terms.group
        return workload.moving_as or f"{workload.namespace}/{group or workload.replica}"

    @cached_property
    def out_of_reach(self) -> str | None:
        """Say why no rule lets us move it or end it, in words that follow "a job which"."""
        workload = self._workload
        if workload.is_slurm_node:
            return "is a Slurm node that Slinky runs. Use `kind: slurm` for these nodes"
        if kind := workload.unreadable:
            # Its pods are enough to go on, if they have opted in and it is moved by evicting them.
            is_plain = not kind.switch and kind.group in ("apps", "batch")
            if not (is_plain and (self._override or self._consents)):
                return f"rollout can't see all of, since it may not list {kind}. Apply {ROLE_FILE}"
        for budget in self._policy.budgets:
            covered = sum(_covers(budget, pod) for pod in workload.bound)
            if covered > budget.get("status", {}).get("disruptionsAllowed", 0):
                return f"the disruption budget {budget['metadata']['name']} protects"
        return None

    @property
    def fixed_because(self) -> str | None:
        """Say why it can't be moved, in words that follow "a job which", or return None."""
        lacks_terms = self._terms if isinstance(self._terms, str) else None
        return self.out_of_reach or self._workload.cannot_restart_because or lacks_terms

    @property
    def is_refused(self) -> bool:
        """Return whether its own words, or something that no rule can change, keep us off it."""
        return bool(self.out_of_reach or (self.refusal and not self._override))


def _words(part: Part) -> dict[str, str]:
    """Merge the annotations of a pod and its owners. The nearest to the pod wins."""
    words: dict[str, str] = {}
    for item in (*(owner.item for owner in reversed(part.chain)), part.pod):
        words |= {key: value for key, value in labels(item).items() if key == _PREEMPTABLE}
        words |= annotations(item)
    return words


def _refusal(part: Part) -> str | None:
    """Quote a pod's refusal. What it says to us wins over what it says to other tools."""
    words = _words(part)
    for key, harmless in ({MOVABLE: "true"} if MOVABLE in words else _CONVENTIONS).items():
        if words.get(key, harmless).lower() != harmless:
            return _quoted(key, words[key])
    return None


def _consent(part: Part) -> bool:
    words, job = _words(part), part.chain[0] if part.chain else None
    return any(
        words.get(key, "").lower() == "true" for key in (MOVABLE, _SAFE_TO_EVICT, _PREEMPTABLE)
    ) or bool(job and job.kind == JOB and job.item and ignores_disruption(job.item))


def _quoted(key: str, value: str) -> str:
    return f'`{key}: "{value[:40]}"`'


def _covers(budget: Object, pod: Object) -> bool:
    selector = budget["spec"].get("selector")
    return (
        selector is not None
        and budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and (selector.get("matchLabels") or {}).items() <= labels(pod).items()
        and meets(labels(pod), selector.get("matchExpressions"))
    )
