"""Stores firmware files under their SHA-256."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rollout.files.fwpkg import is_package, read_package
from rollout.files.parts import stamps_of
from rollout.model.bundle import Image
from rollout.model.errors import InputError


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ImageStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._checked: dict[str, tuple[int, int, int]] = {}

    def add(self, source: Path, sha256: str) -> None:
        """Copy a file into the store atomically. Adding it again replaces a damaged copy."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            copy = Path(shutil.copyfile(source, Path(scratch) / sha256))
            if sha256_of(copy) != sha256:
                raise InputError(f"{source} changed while it was being copied. Add it again.")
            with copy.open("rb") as file:
                os.fsync(file.fileno())
            copy.replace(self._folder / sha256)

    def remove(self, sha256: str) -> None:
        (self._folder / sha256).unlink(missing_ok=True)

    def sizes(self, images: Iterable[Image]) -> dict[str, int]:
        """Return the size of each of these images that is in the store, by SHA-256."""
        paths = (self._folder / image.sha256 for image in images)
        return {path.name: path.stat().st_size for path in paths if path.is_file()}

    def stamps(self, images: Iterable[Image]) -> dict[str, dict[str, int]] | None:
        """Read these images' comparison stamps, by SHA-256. Return None if one can't be read."""
        table: dict[str, dict[str, int]] = {}
        for image in images:
            path = self._folder / image.sha256
            try:
                own = stamps_of(image, read_package(path)) if is_package(path) else {}
            except (OSError, InputError):
                return None
            table[image.sha256] = table.get(image.sha256, {}) | own
        return table

    def path_of(self, image: Image) -> Path:
        """Return an image's file, after checking its hash.

        It is hashed again only if it changes.
        """
        path = self._folder / image.sha256
        fix = "Run `rollout bundle add` on its manifest again."
        if self.already_checked(image):
            return path
        try:
            signature = _signature(path)
            if sha256_of(path) != image.sha256:
                raise InputError(f"{path}: the image {image.file} has changed in the store. {fix}")
        except OSError as error:
            raise InputError(f"{path}: the image {image.file}: {error.strerror}. {fix}") from None
        self._checked[image.sha256] = signature
        return path

    def already_checked(self, image: Image) -> Path | None:
        """Return an image's file if it has not changed since it was hashed. This is quick."""
        path = self._folder / image.sha256
        with suppress(OSError):
            if self._checked.get(image.sha256) == _signature(path):
                return path
        return None


def _signature(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
