"""Defines the states of a rollout, a pod and a hold.

A pod is prepared (checked, and staged where the policy allows) while it trains. It then waits for
its turn, goes out, and comes back. Every change of step goes through `POD_TRANSITIONS`.
"""

from enum import StrEnum


class RolloutState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETE = "complete"
    PARTIAL = "partial"
    ABORTED = "aborted"
    ROLLED_BACK = "rolled_back"

    @property
    def ended(self) -> bool:
        return self not in (RolloutState.RUNNING, RolloutState.PAUSED)


class Mode(StrEnum):
    OUTAGE = "outage"  # pods are drained
    LIVE = "live"  # controllers are reset under running jobs
    REPAIR = "repair"  # one compute tray is cycled, while the rest of its pod trains
    VERIFY = "verify"  # what was fixed by hand is read and checked, and nothing is changed


class Purpose(StrEnum):
    UPGRADE = "upgrade"
    TRIAL = "trial"  # a schedule's canary wave
    ROLLBACK = "rollback"
    FIX = "mend"  # a retry, repair or verification of one pod or tray
    RECOVERY = "recovery"  # finishes what a restored database had forgotten

    @property
    def judges_its_bundle(self) -> bool:
        """Return whether failures count against the bundle.

        They don't in a rollback or a repair, which work on hardware that has already given trouble.
        """
        return self in (Purpose.UPGRADE, Purpose.TRIAL)


class Cause(StrEnum):
    """Says what a failure or a delay is put down to. Only `firmware` counts against a bundle."""

    FIRMWARE = "firmware"  # the device was healthy before the write, and isn't after it
    DEVICE = "device"  # it was bad at its check, or an earlier rollout left it behind
    SITE = "site"  # the network, the scheduler, a credential, a manifest or rollout itself


class PauseCause(StrEnum):
    OPERATOR = "operator"
    GATE = "gate"
    BUDGET = "budget"
    UNTESTED = "untested"  # a gate can't judge the bundle, which may not be to blame
    APPROVAL = "approval"
    HALT = "halt"
    STUCK = "stuck"  # something must be fixed first
    SITE = "site"  # a setting is wrong or has changed; it resumes by itself once that is put right
    RESTORED = "restored"  # the database is out of date until `rollout recover`

    @property
    def is_failure(self) -> bool:
        return self in (PauseCause.GATE, PauseCause.BUDGET)

    @property
    def has_evidence(self) -> bool:
        """Return whether the pause rests on pod results, which resuming sets aside."""
        return self.is_failure or self is PauseCause.UNTESTED


class Answer(StrEnum):
    """Names the verdicts that a gate or a probe can give."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class BundleStatus(StrEnum):
    CANDIDATE = "candidate"
    PROMOTED = "promoted"
    BANNED = "banned"


class PodStep(StrEnum):
    PENDING = "pending"
    PREPARING = "preparing"
    READY = "ready"
    RECHECKING = "rechecking"  # checked once more, just before its replica is stopped
    CLOSING = "closing"
    OUT = "out"
    PATCHING = "patching"  # being upgraded while it stays in service
    FINISHING = "finishing"  # back in service, with late trays still held
    UPGRADED = "upgraded"
    DEGRADED = "degraded"
    QUARANTINED = "quarantined"
    BLOCKED = "blocked"
    SKIPPED = "skipped"


_S = PodStep
POD_TRANSITIONS: dict[PodStep, set[PodStep]] = {
    _S.PENDING: {_S.PREPARING, _S.BLOCKED, _S.SKIPPED},
    _S.PREPARING: {_S.READY, _S.BLOCKED, _S.UPGRADED, _S.DEGRADED},
    _S.RECHECKING: {_S.READY, _S.BLOCKED, _S.UPGRADED, _S.DEGRADED},
    _S.READY: {_S.PENDING, _S.RECHECKING, _S.CLOSING, _S.OUT, _S.PATCHING, _S.BLOCKED, _S.SKIPPED},
    _S.PATCHING: {_S.UPGRADED, _S.DEGRADED, _S.QUARANTINED, _S.BLOCKED},
    _S.CLOSING: {_S.READY, _S.RECHECKING, _S.OUT, _S.BLOCKED, _S.SKIPPED},
    _S.OUT: {_S.FINISHING, _S.UPGRADED, _S.DEGRADED, _S.QUARANTINED, _S.BLOCKED},
    _S.FINISHING: {_S.UPGRADED, _S.DEGRADED},
    _S.UPGRADED: set(),
    # Only an operator moves a pod on from these.
    _S.BLOCKED: {_S.PENDING, _S.SKIPPED},
    _S.SKIPPED: {_S.PENDING},
    _S.DEGRADED: {_S.PENDING, _S.UPGRADED},
    _S.QUARANTINED: {_S.PENDING, _S.UPGRADED, _S.DEGRADED, _S.SKIPPED},
}

# A rollout has its claim on a pod in exactly these steps. A closed pod has only its holds, since
# it may wait for days, and an urgent fix must be able to reach it.
BEING_CHECKED = frozenset({_S.PREPARING, _S.RECHECKING})
IN_FLIGHT = BEING_CHECKED | {_S.OUT, _S.PATCHING, _S.FINISHING}
NOT_OUT_YET = BEING_CHECKED | {_S.PENDING, _S.READY, _S.CLOSING}
ON_BUNDLE = frozenset({_S.FINISHING, _S.UPGRADED, _S.DEGRADED})


POD_STATES = (
    "pending",
    "staged",
    "closing",
    "upgrading",
    "upgraded",
    "degraded",
    "quarantined",
    "blocked",
    "skipped",
    "rolled_back",
)


def public_state(step: PodStep, staged: bool, purpose: Purpose) -> str:
    """Return the name that `status` shows for a pod's step."""
    if purpose is Purpose.ROLLBACK and step in (_S.UPGRADED, _S.DEGRADED):
        return "rolled_back"
    if step in (*BEING_CHECKED, _S.READY):
        return "staged" if staged else "pending"
    return "upgrading" if step in IN_FLIGHT else step.value


class Phase(StrEnum):
    CHECK = "check"
    STAGE = "stage"
    DRAIN = "drain"
    FLASH = "flash"
    ACTIVATE = "activate"
    VERIFY = "verify"
    RELEASE = "release"
    LATE_TRAYS = "late_trays"


class HoldPurpose(StrEnum):
    RESERVED = "reserved"  # healthy; the planner lifts it when no replica needs it
    WORK = "work"  # being upgraded
    UNHEALTHY = "unsound"  # left behind; only verification lifts it
