"""Keeps the files that callers send, until the requests that name them have used them."""

import asyncio
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from rollout.http.errors import FilesNeeded, TooLarge
from rollout.http.signatures import Upload
from rollout.model.errors import FailedError, InputError, Invalid, Unavailable

_KEPT_FOR = 6 * 3600  # seconds since its last use; a bundle's other images may be slow to follow
_LEFT_FREE = 2**30  # bytes; the database may be on the same disk
_LONGEST_NAME = 200  # bytes


class Uploads:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def receive(self, sha256: str, size: int, chunks: AsyncIterator[bytes]) -> None:
        """Write a file to disk as it arrives, and keep it if it has this hash."""
        try:
            self._folder.mkdir(exist_ok=True)
            await asyncio.to_thread(self.remove_old)
            self._require_room(size)
            digest = hashlib.sha256()
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                with (draft := Path(scratch) / sha256).open("wb") as file:
                    async for chunk in chunks:
                        self._require_room(len(chunk))
                        digest.update(chunk)
                        await asyncio.to_thread(file.write, chunk)
                if digest.hexdigest() != sha256:
                    raise Invalid(f"The file's SHA-256 is {digest.hexdigest()}. Send it again.")
                draft.replace(self._folder / sha256)
        except OSError as error:
            raise Unavailable(f"The server can't store the file: {error.strerror}.") from None

    def _require_room(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free - size < _LEFT_FREE:
            raise TooLarge("The file would leave the server's disk under 1 GiB free. Make room.")

    def remove_old(self) -> None:
        for path in self._folder.glob("*"):
            with suppress(OSError):  # another server may be removing it too
                if path.stat().st_mtime < time.time() - _KEPT_FOR:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def require(self, arguments: dict[str, Any]) -> None:
        """Raise FilesNeeded unless every file that the arguments name is here."""
        missing = set()
        for upload in _uploads_in(arguments):
            try:
                os.utime(self._folder / upload.sha256)
            except FileNotFoundError:
                missing.add(upload.sha256)
        if missing:
            raise FilesNeeded(sorted(missing))

    @contextmanager
    def as_paths(
        self, arguments: dict[str, Any]
    ) -> Iterator[tuple[dict[str, Any], Callable[[str], str]]]:
        """Yield the arguments with a path for each upload, and a way to put its name back in text.

        An error that is raised meanwhile names the files as the caller does.
        """
        if not any(_uploads_in(arguments)):
            yield arguments, str
            return
        names: dict[str, str] = {}

        def renamed(text: str) -> str:
            for path, name in names.items():
                text = text.replace(path, name)
            return text

        def placed(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: placed(each) for key, each in value.items()}
            if not isinstance(value, Upload):
                return value
            path = Path(scratch, str(len(names)), _file_name(value.name))
            path.parent.mkdir()
            path.symlink_to(self._folder / value.sha256)
            names[str(path)] = value.name
            return path

        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            try:
                yield placed(arguments), renamed
            except (InputError, FailedError) as error:
                error.args = (renamed(str(error)),)
                raise


def _uploads_in(value: object) -> Iterator[Upload]:
    if isinstance(value, Upload):
        yield value
    for each in value.values() if isinstance(value, dict) else ():
        yield from _uploads_in(each)


def _file_name(given: str) -> str:
    """Return the last part of a caller's path. Its ending says what kind of file it is."""
    name = PureWindowsPath(given.replace("\0", "")).name.encode()[-_LONGEST_NAME:]
    return "file" if name in (b"", b".", b"..") else name.decode(errors="replace")
