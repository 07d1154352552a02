"""Check, for `doctor`, the settings and rights that a rollout depends on in Slurm."""

import re
from collections.abc import Sequence
from fnmatch import filter as matching

from rollout.model.documents.site import Check
from rollout.model.rules import Rule
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.slurm.config import Config
from rollout.schedulers.slurm.holds import Holds

_OLDEST = (22, 5)
# Real seconds. A worker looks at a stopping job every 15 s, and may have to take over from another.
_SHORTEST_JOB_AGE = 120


def check_config(config: Config, rules: Sequence[Rule]) -> Check:
    """Fail for a setting that would do harm or defeat a rule, and mention one that costs."""
    version, problems, notes = config["SLURM_VERSION"], [], []
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        problems.append(f"Slurm {version} is too old. rollout needs 22.05 or later.")
    age = int(next(iter(re.findall(r"\d+", config["MinJobAge"])), 0))
    if 0 < age < _SHORTEST_JOB_AGE:
        problems.append(
            f"MinJobAge is {age} s, so a job that saves and exits may be forgotten before it is "
            f"requeued. Set it to {_SHORTEST_JOB_AGE} or more."
        )
    is_saving_power = config["SuspendTime"][:1].isdigit() and config["SuspendProgram"] != "(null)"
    if is_saving_power and "drain" not in config["SuspendExcStates"].lower():
        problems.append(
            "SuspendTime lets Slurm power down a node that we have drained, even during a write. "
            "Add drain to SuspendExcStates."
        )
    problems += _rules_that_match_nothing(config, rules)
    if not config.is_on("JobRequeue"):
        notes.append("with JobRequeue=0, only jobs submitted with --requeue can be moved")
    if not config.is_on("JobFileAppend"):
        notes.append("with JobFileAppend=0, a moved job's log may go on in a new file")
    detail = " ".join(problems) or "; ".join([f"Slurm {version}", *notes])
    return Check(check="slurm settings", ok=not problems, detail=detail)


def _rules_that_match_nothing(config: Config, rules: Sequence[Rule]) -> list[str]:
    known = {"partition": list(config.partitions)}
    if config.qos or not config.has_accounting:  # otherwise slurmdbd didn't answer
        known["qos"] = list(config.qos)
    return [
        f"Rule {number} matches no {key} that Slurm has. Correct `{key}` in scheduler.rules."
        for number, rule in enumerate(rules, start=1)
        for key, names in known.items()
        if (globs := getattr(rule.match, key)) and not any(matching(names, g) for g in globs)
    ]


async def check_reservations(holds: Holds, node: str) -> Check:
    """Make and delete a reservation, which takes the rights that a rollout needs."""
    try:
        detail, ok = f"one was made for {await holds.try_reserving(node)}, and deleted", True
    except SchedulerError as error:
        detail, ok = f"{error}. Give this user a Slurm administrator's rights.", False
    return Check(check="slurm reservations", ok=ok, detail=detail)
