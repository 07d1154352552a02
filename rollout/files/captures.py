"""Reads and writes captures: JSON files that map each URI of one device to its reply."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollout.files.limits import LARGEST_CAPTURE
from rollout.files.saving import replacing
from rollout.files.text import read_text
from rollout.model.errors import InputError

_MAKE_ONE = "Make one with `rollout inventory probe ADDRESS --save FILE`."


def read_capture(path: Path) -> dict[str, dict[str, Any]]:
    try:
        bodies = json.loads(read_text(path, LARGEST_CAPTURE))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{error.lineno}: not valid JSON: {error.msg}. {_MAKE_ONE}"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: it is not a capture. {_MAKE_ONE}") from None
    if not isinstance(bodies, dict) or not all(isinstance(body, dict) for body in bodies.values()):
        raise InputError(f"{path}: it should map each URI to its reply. {_MAKE_ONE}")
    return bodies


def write_capture(path: Path, bodies: Mapping[str, object]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(bodies, indent=1, sort_keys=True) + "\n")
