"""Defines a site's rules, which give terms to the jobs that state none of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Self

from pydantic import Field, model_validator

from rollout.model.terms import DEFAULT_WAIT, Signal, Terms
from rollout.model.values import Duration, FileModel, Name, OneOrMore

# What a rule can match on, and what else it can set, for each scheduler that has rules.
KEYS = {
    "slurm": ("qos", "partition", "account", "user", "name", "wckey", "signal"),
    "kubernetes": ("namespace", "labels", "kind", "queue"),
}


class Match(FileModel):
    """Selects jobs. Each value is a glob or a list of globs, and every key must match."""

    qos: OneOrMore | None = None
    partition: OneOrMore | None = None
    account: OneOrMore | None = None
    user: OneOrMore | None = None
    name: OneOrMore | None = None
    wckey: OneOrMore | None = None
    namespace: OneOrMore | None = None
    labels: dict[Name, OneOrMore] | None = Field(default=None, min_length=1)
    kind: OneOrMore | None = None
    queue: OneOrMore | None = None

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        # A slip of indentation must not make every job movable.
        if not any(value for _, value in self):
            raise ValueError(
                'it is empty. To match every job, use `user: "*"` or `namespace: "*"`.'
            )
        return self

    @cached_property
    def _globs(self) -> dict[str, list[str]]:
        return {key: value for key, value in self if isinstance(value, list)}

    def selects(self, facts: Mapping[str, str], labels: Mapping[str, str]) -> bool:
        return _fit(self._globs, facts) and _fit(self.labels or {}, labels)

    def __str__(self) -> str:
        wanted = self._globs | (self.labels or {})
        return ", ".join(f"{key}: {' or '.join(globs)}" for key, globs in wanted.items())


def _fit(wanted: Mapping[str, list[str]], have: Mapping[str, str]) -> bool:
    return all(
        key in have and any(fnmatchcase(have[key], glob) for glob in globs)
        for key, globs in wanted.items()
    )


class Rule(FileModel):
    """Says what a rollout may do to the jobs that match. With no other key, it may do nothing."""

    match: Match
    movable: bool = False
    signal: Signal | None = None  # for a job that names none
    wait: Duration | None = None  # for it to save, exit or requeue itself
    restart: Duration | None = None
    end_after: Duration | None = None  # from when its owner is told, if it can't be moved

    @property
    def keys(self) -> list[str]:
        """List the keys that are set here or in `match`."""
        return [key for key, value in (*self.match, *self) if value is not None]


@dataclass(frozen=True)
class MatchedRule:
    """Holds the rule that applies to a job, with its place in the list, counted from 1."""

    number: int
    rule: Rule

    @property
    def terms(self) -> Terms | None:
        """Return the terms on which the job may be moved, or None if the rule doesn't allow it."""
        rule = self.rule
        if not rule.movable:
            return None
        said = {"signal": rule.signal, "wait": rule.wait, "restart": rule.restart}
        given = {key: value for key, value in said.items() if value is not None}
        return Terms().model_copy(update={"wait": DEFAULT_WAIT} | given)

    def __str__(self) -> str:
        return f"rule {self.number} ({self.rule.match})"


def first_match(
    rules: Sequence[Rule], facts: Mapping[str, str], labels: Mapping[str, str] | None = None
) -> MatchedRule | None:
    """Return the first rule that selects a job. `facts` omits what the job doesn't have."""
    for number, rule in enumerate(rules, start=1):
        if rule.match.selects(facts, labels or {}):
            return MatchedRule(number, rule)
    return None
