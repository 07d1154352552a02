"""Read and write our marks in a job's admin comment, beside whatever the site keeps there.

Everything that we change about a job is marked first, so that any worker can finish or undo it.
"""

import re
from dataclasses import dataclass

_STOP = re.compile(r" ?rollout:stop@([\w-]+)@(\d+)@(\d*)(@sent)?(@held)?(?:@term(\d+))?")
_LIMIT = re.compile(r" ?rollout:limit@(\d+)@([\d:-]+)")
_FOLLOWS = re.compile(r" ?rollout:follows@(\S+)")
_NOTICE = re.compile(r" ?\[rollout: ([^\]]*)\]")


@dataclass(frozen=True)
class StopMark:
    """This records a stop. It holds its own deadline, since the job's terms may change."""

    op: str
    at: int  # when the stop began
    due: int | None  # when to requeue the job even if it has not checkpointed
    is_sent: bool = False  # the job has been signalled
    is_held: bool = False  # by us, so that it can't start again if it requeues itself
    term_at: int | None = None  # when to send TERM, if Slurm had no signal of the job's to send

    @property
    def is_unannounced(self) -> bool:
        """Return whether the job is to be requeued with no signal."""
        return self.due == self.at

    def __str__(self) -> str:
        flags = "@sent" * self.is_sent + "@held" * self.is_held
        term = f"@term{self.term_at}" if self.term_at else ""
        return f"rollout:stop@{self.op}@{self.at}@{self.due or ''}{flags}{term}"


@dataclass(frozen=True)
class LimitMark:
    """This records the time limit of a job whose end we have brought forward."""

    restore_at: int
    limit: str


@dataclass(frozen=True)
class AdminComment:
    """This holds a job's admin comment in parts. `str` puts them together again."""

    site: str
    stop: StopMark | None
    limit: LimitMark | None
    follows: str | None  # what we took off a queued job's dependency, while the one before it stops
    notice: str | None

    @classmethod
    def parse(cls, text: str) -> "AdminComment":
        if "rollout:" not in text:
            return cls(text, None, None, None, None)
        notice, text = _take(_NOTICE, text)  # first, since it quotes other people's words
        stop, text = _take(_STOP, text)
        limit, text = _take(_LIMIT, text)
        follows, text = _take(_FOLLOWS, text)
        return cls(
            text.strip(),
            _stop_mark(stop) if stop else None,
            LimitMark(int(limit[1]), limit[2]) if limit else None,
            follows[1] if follows else None,
            notice[1] if notice else None,
        )

    def __str__(self) -> str:
        limit, follows, notice = self.limit, self.follows, self.notice
        parts = (
            self.site,
            self.stop,
            limit and f"rollout:limit@{limit.restore_at}@{limit.limit}",
            follows and f"rollout:follows@{follows}",
            notice and f"[rollout: {' '.join(notice.replace(']', ')').split())}]",
        )
        return " ".join(str(part) for part in parts if part)


def _take(pattern: re.Pattern[str], text: str) -> tuple[re.Match[str] | None, str]:
    return pattern.search(text), pattern.sub("", text)


def _stop_mark(found: re.Match[str]) -> StopMark:
    op, at, due, sent, held, term_at = found.groups()
    due_at, term = (int(time) if time else None for time in (due, term_at))
    return StopMark(op, int(at), due_at, bool(sent), bool(held), term)
