"""Reads YAML into a model, with errors that name the line.

Every scalar stays text until its field's type reads it, so that a version written `1.10` or
`00000082` is never turned into a number.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rollout.files.limits import DEEPEST_YAML, LARGEST_YAML, MOST_YAML_VALUES
from rollout.files.text import read_text
from rollout.model.errors import InputError

Model = TypeVar("Model", bound=BaseModel)
Location = tuple[str | int, ...]

_NULLS = {"", "~", "null", "Null", "NULL"}
_MOST_ERRORS_SHOWN = 10  # so that the first is still on the screen
# Python's own parser is the more forgiving, as with `{a:[b]}`, but takes minutes over a big file.
_LONGEST_FOR_PYTHON = 100_000  # characters
_TOO_MUCH = (
    f"it is over {DEEPEST_YAML} levels deep, or has over {MOST_YAML_VALUES:,} values. "
    "Check its brackets and aliases, or make it smaller."
)

_PLAINER = {
    "missing": "it is missing. Add it.",
    "model_type": "it should hold `key: value` lines.",
    "dict_type": "it should hold `key: value` lines.",
    "list_type": "it should be a list, like [a, b].",
    "string_type": "it should be one value. Put quotes round text that holds `[`, `{` or `: `.",
    "too_short": "it is empty. List at least one.",
    "bool_parsing": "it should be true or false.",
}


class YamlFile:
    """Holds a YAML file's data, and the line that each value is on."""

    def __init__(self, path: Path, list_as: str | None = None) -> None:
        """Read the file. If it holds a list, that is read as if it were under the key `list_as`."""
        self.path = path
        self._lines: dict[Location, int] = {}
        self.blanks: set[Location] = set()  # the keys with nothing after them, not even `null`
        try:
            root = _compose(path, read_text(path, LARGEST_YAML))
            is_too_much = root and _count(root, 0, {}) > MOST_YAML_VALUES
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(
                f"{path}:{line}: not valid YAML: {error.problem}. "
                "Check the indentation (plain spaces only, no tabs), brackets and quotes."
            ) from None
        except RecursionError:
            is_too_much = True
        except yaml.YAMLError as error:
            problem = str(error).splitlines()[0]
            raise InputError(f"{path}: not valid YAML: {problem}. Is it the right file?") from None
        if is_too_much:
            raise InputError(f"{path}:1: {_TOO_MUCH}")
        if list_as and isinstance(root, yaml.SequenceNode):
            data: Any = {list_as: self._read(root, (list_as,))}
        else:
            data = self._read(root, ()) if root else None
        if not isinstance(data, dict | None):
            raise InputError(f"{path}:1: it should hold `key: value` lines. Is it the right file?")
        self.data: dict[str, Any] = data or {}

    def parse(self, model: type[Model], data: Mapping[str, Any] | None = None) -> Model:
        try:
            return model.model_validate(self.data if data is None else data)
        except ValidationError as error:
            details = error.errors(include_url=False)[:_MOST_ERRORS_SHOWN]
            raise InputError("\n".join(self.describe(*explain(d)) for d in details)) from None

    def place(self, location: Location) -> str:
        while location and location not in self._lines:
            location = location[:-1]
        return f"{self.path}:{self._lines.get(location, 1)}"

    def describe(self, location: Location, problem: str) -> str:
        place = self.place(location)
        return f"{place}: {dotted(location)}: {problem}" if location else f"{place}: {problem}"

    def error(self, location: Location, problem: str) -> InputError:
        return InputError(self.describe(location, problem))

    def refuse_empty_values(self, location: Location, section: object) -> None:
        """Raise InputError for a key with no value, in a section where that can't mean anything."""
        for key, value in section.items() if isinstance(section, dict) else ():
            if value is None:
                problem = (
                    "it is empty, so it would match everything. Give it a value, or remove it."
                )
                raise self.error((*location, key), problem)

    def _read(self, node: yaml.Node, location: Location) -> Any:
        self._lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            if not (node.style or node.value):
                self.blanks.add(location)
            return None if not node.style and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*location, i)) for i, item in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(location, "a key should be plain text. Put quotes round it.")
            self._lines[(*location, key.value)] = key.start_mark.line + 1
            if key.value in mapping:
                raise self.error((*location, key.value), "it is set twice. Keep one.")
            mapping[key.value] = self._read(value, (*location, key.value))
        if isinstance(mapping.get("<<"), dict):
            return mapping.pop("<<") | mapping
        return mapping


def _compose(path: Path, text: str) -> yaml.Node | None:
    """Parse YAML into nodes. A big file is measured first, which takes no memory."""
    loader: Any = yaml.BaseLoader
    if len(text) > _LONGEST_FOR_PYTHON:
        loader = getattr(yaml, "CBaseLoader", loader)
        depth = values = 0
        for event in yaml.parse(text, Loader=loader):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if values > MOST_YAML_VALUES or depth > DEEPEST_YAML + 1:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise InputError(f"{path}:{line}: {_TOO_MUCH}")
    root: yaml.Node | None = yaml.compose(text, Loader=loader)
    return root


def _count(node: yaml.Node, depth: int, known: dict[tuple[int, int], int]) -> int:
    """Count a node's values without expanding any alias twice. Too deep counts as too many."""
    if depth > DEEPEST_YAML:
        return MOST_YAML_VALUES + 1
    if isinstance(node, yaml.ScalarNode):
        return 1
    if (key := (id(node), depth)) not in known:
        inner = [v for _, v in node.value] if isinstance(node, yaml.MappingNode) else node.value
        known[key] = 1 + sum(_count(each, depth + 1, known) for each in inner)
    return known[key]


def dotted(location: Location) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")


def explain(detail: ErrorDetails) -> tuple[Location, str]:
    """Return where a validation error is, and its message without pydantic's jargon."""
    location = tuple(part for part in detail["loc"] if part != "[key]")
    if detail["type"] == "unknown_key":
        return (*location, detail["ctx"]["key"]), detail["msg"]
    if detail["input"] is None:
        return location, "it is empty. Give it a value."
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return location, _PLAINER.get(detail["type"], message)


def load(path: Path, model: type[Model]) -> Model:
    return YamlFile(path).parse(model)
