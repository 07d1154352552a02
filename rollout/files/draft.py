"""Drafts a manifest from firmware packages.

A person must finish it, because devices spell versions differently from their packages.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from rollout.files.fwpkg import Package
from rollout.files.images import sha256_of
from rollout.files.parts import guess_target, usual_id
from rollout.model.errors import InputError

_PREFACE = """\
# A draft. Check each kind and target, and correct `expect` to the component ids and the version
# spellings that your devices report: `rollout inventory list --json` shows them. Every part of
# each package is listed. One named `component 0x...` needs the id that your devices give it.
"""


def write_draft(out: Path, packages: dict[Path, Package], platforms: Sequence[str]) -> None:
    document = {
        "name": next(iter(packages.values())).version,
        "images": [_image(out, path, package, platforms) for path, package in packages.items()],
    }
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(_PREFACE + yaml.safe_dump(document, sort_keys=False, allow_unicode=True))
    except OSError as error:
        raise InputError(f"--manifest {out}: {error.strerror}. Name a new file.") from None


def _image(out: Path, path: Path, package: Package, platforms: Sequence[str]) -> dict[str, object]:
    kind, target = guess_target(package)
    expect: dict[str, list[str]] = {}
    for part in package.components:
        name = usual_id(kind, target, part) or f"component 0x{part.identifier:04X}"
        expect[name] = list(dict.fromkeys([*expect.get(name, []), part.version]))
    return {
        "file": os.path.relpath(path.absolute(), out.absolute().parent),
        "sha256": sha256_of(path),
        "platforms": list(platforms),
        "kind": kind.value,
        "target": target,
        "expect": expect,
    }
