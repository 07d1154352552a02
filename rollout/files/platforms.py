"""Platform profiles: the shipped ones, a home's own, and a site's overrides."""

from pathlib import Path
from typing import Any

from rollout.files.yaml_file import YamlFile
from rollout.model.errors import suggest
from rollout.model.platform import Platform

_SHIPPED = Path(__file__).parent / "profiles"


def load_platforms(own: Path | None = None) -> dict[str, Platform]:
    """A profile is named by its file. One in `own` replaces a shipped one of that name."""
    folders = [_SHIPPED, own] if own else [_SHIPPED]
    files = {
        path.stem: YamlFile(path)
        for folder in folders
        for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")])
    }
    return {
        name: file.parse(Platform, _resolve(name, files, ()) | {"name": name})
        for name, file in files.items()
    }


def _resolve(name: str, files: dict[str, YamlFile], heirs: tuple[str, ...]) -> dict[str, Any]:
    data = dict(files[name].data)
    parent = data.pop("extends", None)
    if parent is None:
        return data
    if str(parent) not in files:
        raise files[name].error(("extends",), f"unknown platform. {suggest(str(parent), files)}")
    if parent in (*heirs, name):
        raise files[name].error(("extends",), "it extends itself. Extend another platform.")
    return _merge(_resolve(parent, files, (*heirs, name)), data)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_mappings else value
    return merged
