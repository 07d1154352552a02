"""Collects the problems in a file, so that one run reports them all."""

from collections.abc import Callable

from rollout.files.limits import MOST_PROBLEMS
from rollout.model.errors import InputError
from rollout.model.text import count


class Problems:
    def __init__(self, source: object, place: Callable[[int], str] | None = None) -> None:
        self.source = source
        self.place = place or (lambda line: f"{source}:{line}")
        self._found: dict[tuple[int, str], None] = {}
        self.lines: set[int] = set()
        self.warnings: list[str] = []  # what was left out, which doesn't stop the import

    def add(self, line: int, problem: object) -> None:
        self._found[line, str(problem)] = None
        self.lines.add(line)
        if len(self._found) >= MOST_PROBLEMS:
            self.refuse_if_any()

    def refuse_if_any(self) -> None:
        if self._found:
            in_order = sorted(self._found, key=lambda found: found[0])
            told = [f"{self.place(line)}: {text}" for line, text in in_order]
            total = count(len(told), "problem")
            if len(told) >= MOST_PROBLEMS:
                total = f"Stopped at {total}"
            raise InputError("\n".join([*told, *self.warnings, f"{total}; nothing imported."]))
