"""Collects the problems in a file, so that one run reports them all."""

from collections.abc import Callable

from rollout.model.errors import InputError
from rollout.model.text import count


class Problems:
    def __init__(self, source: object, place: Callable[[int], str] | None = None) -> None:
        self.source = source
        self.place = place or (lambda line: f"{source}:{line}")
        self._found: dict[tuple[int, str], None] = {}
        self.lines: set[int] = set()

    def add(self, line: int, problem: object) -> None:
        self._found[line, str(problem)] = None
        self.lines.add(line)

    def refuse_if_any(self) -> None:
        if self._found:
            in_order = sorted(self._found, key=lambda found: found[0])
            told = [f"{self.place(line)}: {text}" for line, text in in_order]
            raise InputError(
                "\n".join([*told, f"{count(len(told), 'problem')}; nothing imported."])
            )
