"""Reading a bundle manifest, and checking it against its files and the platform profiles."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from rollout.files.images import sha256_of
from rollout.files.yaml_file import Location, YamlFile
from rollout.model.bundle import Bundle, Image
from rollout.model.errors import suggest
from rollout.model.platform import Platform


@dataclass(frozen=True)
class Manifest:
    file: YamlFile
    bundle: Bundle  # each image has its SHA-256, and its file's name without the folder
    sources: dict[str, Path]  # by SHA-256


def read_manifest(path: Path, platforms: dict[str, Platform]) -> Manifest:
    file = YamlFile(path)
    bundle = file.parse(Bundle)
    sources = {}
    expected_by: dict[tuple[str, str, str], int] = {}
    for index, image in enumerate(bundle.images):
        here = ("images", index)
        _check_target(file, here, image, platforms)
        for key in ((p, image.kind, pattern) for p in image.platforms for pattern in image.expect):
            if expected_by.setdefault(key, index) != index:
                raise file.error(
                    (*here, "expect", key[2]),
                    f"images[{expected_by[key]}] expects it too, on {key[0]}. Keep one.",
                )
        source = path.parent / image.file
        image.sha256 = _hash(file, here, image, source)
        image.file = PureWindowsPath(image.file).name
        sources[image.sha256] = source
    return Manifest(file, bundle, sources)


def _check_target(
    file: YamlFile, here: Location, image: Image, platforms: dict[str, Platform]
) -> None:
    for name in image.platforms:
        if name not in platforms:
            raise file.error((*here, "platforms"), f"unknown {name!r}. {suggest(name, platforms)}")
        dialect = platforms[name].dialect(image.kind)
        if dialect is None:
            raise file.error(
                (*here, "kind"), f"the {name} profile can't update {image.kind} devices. Remove it."
            )
        if image.target not in dialect.targets:
            raise file.error(
                (*here, "target"),
                f"a {name} {image.kind} device has no target {image.target!r}. "
                f"{suggest(image.target, dialect.targets)}",
            )


def _hash(file: YamlFile, here: Location, image: Image, source: Path) -> str:
    try:
        if not source.stat().st_size:
            raise file.error((*here, "file"), f"{source} is empty. Fetch it again.")
        sha256 = sha256_of(source)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise file.error(
            (*here, "file"), f"{source}: {why}. The path is relative to the manifest."
        ) from None
    if image.sha256 and image.sha256.lower() != sha256:
        raise file.error(
            (*here, "sha256"), f"{source} has {sha256}. Fetch it again, or correct the manifest."
        )
    return sha256
