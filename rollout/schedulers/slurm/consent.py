"""Work out on what terms a Slurm job may be moved: its own, an operator's or a rule's."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollout.model.jobs import SchedulerContext
from rollout.model.rules import MatchedRule, Rule, first_match
from rollout.model.terms import DEFAULT_WAIT, OPT_IN, Terms, words_of
from rollout.schedulers.slurm.commands import instant, seconds_in
from rollout.schedulers.slurm.config import Config

NO_SIGNAL = "names no `signal=` in its comment, and no `--signal`"
_FACTS = {
    "qos": "QOS",
    "partition": "Partition",
    "account": "Account",
    "user": "UserName",
    "name": "Name",
    "wckey": "WCKey",
}


@dataclass(frozen=True)
class SiteTerms:
    """This holds all that bears on a job's terms, apart from the job itself."""

    context: SchedulerContext
    rules: Sequence[Rule] = ()
    config: Config = field(default_factory=Config)


class Consent:
    """This holds one job's terms, or else why it has none, in words that follow "a job which"."""

    def __init__(
        self, row: dict[str, str], uid: str, site: SiteTerms, own_signal: str | None
    ) -> None:
        self._row, self._config = row, site.config
        # Slurm stars a WCKey that is the user's default.
        self._facts = {k: v for k, name in _FACTS.items() if (v := row[name].removeprefix("*"))}
        self.rule: MatchedRule | None = first_match(site.rules, self._facts)
        self.terms: Terms | None = None
        self.lacking: str | None = None
        own = None
        if OPT_IN in re.split(r"[\s,;]+", row["Comment"]):
            try:
                own = Terms.of(words_of(row["Comment"]))
            except ValueError as error:
                self.lacking = f"has a comment whose {error}"
        group = [f"{row['UserName']}/{own.group}"] if own and own.group else []
        override = site.context.terms_of(own, uid, [row["JobID"], *group])
        self.is_overridden = override is not None
        self.is_by_rule = not (override or own)
        self.has_rules_signal = not any(terms and terms.signal for terms in (override, own))
        by_rule = self.rule.terms if self.rule else None
        if override:
            self.terms, self.lacking = self._filled_in(override, own), None
        elif own and (own.signal or (own_signal and not by_rule)):
            self.terms = own
        elif own and by_rule:
            self.terms = by_rule.model_copy(
                update={k: getattr(own, k) for k in own.model_fields_set}
            )
        elif own:
            # A signal kills a job that doesn't catch it, and a requeue without one loses its work.
            self.lacking = NO_SIGNAL
        elif by_rule and not self.lacking:
            self.terms = by_rule
        elif self.rule:
            self.lacking = self.lacking or f"{self.rule} does not make movable"
        else:
            self.lacking = self.lacking or f"has no `{OPT_IN}` in its comment, and matches no rule"

    def _filled_in(self, override: Terms, own: Terms | None) -> Terms:
        """Take the signal and the wait that an owner's answer leaves out from the job's rule."""
        if own and own.signal:
            return override
        sources = [each for each in (override, own, self.rule and self.rule.rule) if each]
        signal = next((each.signal for each in sources if each.signal), None)
        wait = next((each.wait for each in sources if each.wait is not None), DEFAULT_WAIT)
        return override.model_copy(update={"signal": signal, "wait": wait})

    def not_yet_because(self) -> str | None:
        """Say why, for now, a rule lets us neither move the job nor end it, or return None."""
        if not (self.is_by_rule and self.rule):
            return None
        row = self._row
        age = time.time() - (instant(row["StartTime"]) or 0)
        if age < self._config.exempt_time(row["QOS"]):
            return "is still within its PreemptExemptTime"
        limit = seconds_in(row["TimeLimit"])
        # From then on submitit spends one of the job's time-outs on our signal, or fails it.
        if (
            self._facts.get("wckey") == "submitit"
            and limit
            and age >= min(0.8 * limit, limit - 600)
        ):
            return "is so near its time limit that submitit would take a signal for a time-out"
        return None

    def limit_on_its_rule(self) -> str | None:
        """Say why a job that only a rule makes movable must not be moved, or return None."""
        match = self.rule.rule.match if self.is_by_rule and self.rule else None
        # Such a rule relies on the owner's consent to preemption, which was not to run again.
        cancels = self._config.cancels_to_preempt(self._row["Partition"], self._row["QOS"])
        if match and (match.qos or match.partition) and cancels:
            return self.not_yet_because() or "has agreed only to be cancelled (PreemptMode=CANCEL)"
        return self.not_yet_because()

    def suggested_rule(self, is_restartable: bool) -> str:
        """Write a rule that would cover this job, by the narrowest thing that the site controls."""
        facts = self._facts
        key = "qos" if facts.get("qos", "normal") != "normal" else "partition"
        value = facts.get(key, "*")
        value = value if re.fullmatch(r"[A-Za-z][\w.-]*", value) else json.dumps(value)
        effect = "movable: true" if is_restartable else "end_after: 24h"
        return f"{{match: {{{key}: {value}}}, {effect}}}"
