"""Loads platform profiles and dialects: the shipped ones, and a home's own."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from rollout.files.yaml_file import YamlFile
from rollout.model.dialect import Dialect
from rollout.model.errors import suggest
from rollout.model.platform import Platform

Model = TypeVar("Model", bound=BaseModel)

_HERE = Path(__file__).parent
# Keys of the models that come from where a file is, and not from what it says.
NOT_WRITTEN = {"platform": ("name", "dialects"), "dialect": ("name", "is_own")}


def load_platforms(home: Path | None = None) -> dict[str, Platform]:
    """Load every profile, named after its file. One in the home replaces a shipped namesake."""
    dialects = load_dialects(home)
    files = _files(_HERE / "profiles", home and home / "platforms")
    return {name: _parse(Platform, name, files, dialects=dialects) for name in files}


def load_dialects(home: Path | None = None) -> list[Dialect]:
    """Load every dialect, named after its file.

    One in the home outranks the shipped ones, unless it has a shipped one's name. Then it only
    takes that one's place.
    """
    shipped = {path.stem for path in (_HERE / "dialects").iterdir()}
    files = _files(_HERE / "dialects", home and home / "dialects")
    for file in files.values():
        if not (match := file.data.get("match")):
            raise file.error(("match",), "it is missing. Say which devices this is for.")
        file.refuse_empty_values(("match",), match)
        for index, each in enumerate(match if isinstance(match, list) else ()):
            file.refuse_empty_values(("match", index), each)
    return [_parse(Dialect, name, files, is_own=name not in shipped) for name in files]


def _files(shipped: Path, own: Path | None) -> dict[str, YamlFile]:
    return {
        path.stem: YamlFile(path)
        for folder in filter(None, (shipped, own))
        for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")])
    }


def _parse(model: type[Model], name: str, files: dict[str, YamlFile], **given: object) -> Model:
    file, what = files[name], model.__name__.lower()
    if stray := given.keys() & file.data.keys():
        raise file.error((min(stray),), "unknown key. Remove it.")
    return file.parse(model, _resolve(what, name, files, ()) | {"name": name} | given)


def _resolve(
    what: str, name: str, files: dict[str, YamlFile], descendants: tuple[str, ...]
) -> dict[str, Any]:
    """Return a file's settings, merged over those of the file that it `extends`."""
    data = dict(files[name].data)
    parent = data.pop("extends", None)
    if parent is None:
        return data
    if str(parent) not in files:
        raise files[name].error(("extends",), f"unknown {what}. {suggest(str(parent), files)}")
    if parent in (*descendants, name):
        raise files[name].error(("extends",), f"it extends itself. Extend another {what}.")
    base = _resolve(what, parent, files, (*descendants, name))
    base.pop("match", None)
    return _merge(base, data)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_mappings else value
    return merged
