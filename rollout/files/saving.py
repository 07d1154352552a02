"""Writes a user's output file atomically."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout.model.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    try:
        if path.exists() and not path.is_file():
            yield path  # such as /dev/stdout
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".rollout-{secrets.token_hex(4)}")
        draft.touch(target.stat().st_mode if target.exists() else 0o666, exist_ok=False)
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
