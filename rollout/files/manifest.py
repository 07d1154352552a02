"""Reads a bundle manifest, and checks it against its files and the platform profiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from rollout.files.fwpkg import Package, is_package, read_package
from rollout.files.images import sha256_of
from rollout.files.yaml_file import Location, YamlFile
from rollout.model.bundle import Activation, Bundle, Image
from rollout.model.device import Source
from rollout.model.dialect import Via
from rollout.model.errors import InputError, suggest
from rollout.model.ethernet import OS, SWITCH_PLATFORMS
from rollout.model.platform import Kind, Platform, TrayProfile


@dataclass(frozen=True)
class Manifest:
    file: YamlFile
    bundle: Bundle  # each image has its SHA-256, and its file's name without the folder
    sources: dict[str, Path]  # by SHA-256
    packages: dict[str, Package]  # those that are PLDM packages


def image_files(path: Path, files: Mapping[str, Path] | None) -> dict[str, tuple[Path, str]]:
    """Return the path and SHA-256 of each file that a manifest names, by that name."""
    file, found = YamlFile(path), {}
    for index, image in enumerate(file.parse(Bundle).images):
        source = _source(file, index, image, files)
        found[image.file] = source, _hash(file, ("images", index), image, source)
    return found


def read_manifest(
    path: Path, platforms: dict[str, Platform], files: Mapping[str, Path] | None = None
) -> Manifest:
    """Read a manifest. With `files`, its images are those, and it can name no other file."""
    file = YamlFile(path)
    bundle = file.parse(Bundle)
    sources, packages = {}, {}
    expected_by: dict[tuple[str, str, str], int] = {}
    for index, image in enumerate(bundle.images):
        here = ("images", index)
        if image.kind is Kind.ETHERNET:
            _check_switch_image(file, here, image)
        else:
            _check_target(file, here, image, platforms)
        _check_match(file, (*here, "match"), file.data["images"][index].get("match"))
        variant = f"{image.kind} {image.match}"
        for key in ((p, variant, pattern) for p in image.platforms for pattern in image.expect):
            if expected_by.setdefault(key, index) != index:
                raise file.error(
                    (*here, "expect", key[2]),
                    f"images[{expected_by[key]}] expects it too, on {key[0]}. "
                    "Keep one, or give each a `match`.",
                )
        source = _source(file, index, image, files)
        image.sha256 = _hash(file, here, image, source)
        if image.kind is not Kind.ETHERNET and is_package(source):
            packages[image.sha256] = _read_package(file, here, image, source, platforms)
        image.file = PureWindowsPath(image.file).name
        sources[image.sha256] = source
    _check_order(file, bundle, platforms)
    return Manifest(file, bundle, sources, packages)


def _source(file: YamlFile, index: int, image: Image, files: Mapping[str, Path] | None) -> Path:
    if files is None:
        return file.path.parent / image.file
    if image.file not in files:
        raise file.error(("images", index, "file"), f"`images` lacks {image.file}. Add it there.")
    return Path(files[image.file])


def _check_switch_image(file: YamlFile, here: Location, image: Image) -> None:
    for name in (name for name in image.platforms if name not in SWITCH_PLATFORMS):
        hint = suggest(name, SWITCH_PLATFORMS)
        raise file.error((*here, "platforms"), f"{name!r} is not an Ethernet platform. {hint}")
    for key, is_wrong, fix in (
        ("target", image.target != OS, f"Write `target: {OS}`."),
        ("expect", list(image.expect) != [OS], f"Write `expect: {{{OS}: VERSION}}`."),
        ("activation", image.activation is not Activation.POWER_CYCLE, "Remove this line."),
        ("match", image.match is not None, "Remove it, and choose switches with --select."),
    ):
        if is_wrong:
            raise file.error((*here, key), f"an Ethernet switch can't take this. {fix}")


def _check_target(
    file: YamlFile, here: Location, image: Image, platforms: dict[str, Platform]
) -> None:
    for name in image.platforms:
        if name in SWITCH_PLATFORMS and name not in platforms:
            raise file.error((*here, "kind"), f"{name} is for Ethernet switches. Write `ethernet`.")
        if name not in platforms:
            raise file.error((*here, "platforms"), f"unknown {name!r}. {suggest(name, platforms)}")
        profile = platforms[name].profile_of(image.kind)
        if profile is None:
            raise file.error(
                (*here, "kind"), f"the {name} profile can't update {image.kind} devices. Remove it."
            )
        if image.target not in profile.targets:
            raise file.error(
                (*here, "target"),
                f"a {name} {image.kind} device has no target {image.target!r}. "
                f"{suggest(image.target, profile.targets)}",
            )
        target = profile.targets[image.target]
        can_reset = isinstance(profile, TrayProfile) and profile.can_reset(target.controller)
        if image.activation is Activation.CONTROLLER_RESET and not can_reset:
            raise file.error(
                (*here, "activation"),
                f"{image.target} has no controller to reset. Remove this line.",
            )
        source = {Via.FLINT: Source.NIC}.get(target.first_via, Source.NVOS)
        if not target.first_via.is_redfish and source not in image.sources:
            raise file.error(
                (*here, "expect"), f"this target's component ids begin with `{source}:`. Add one."
            )


def _check_match(file: YamlFile, here: Location, written: object) -> None:
    """Refuse a `match` that is left empty. The model can't, since stored bundles may have one."""
    if written == {} or here in file.blanks:
        fix = "Give a `manufacturer` or a `part_number`, or remove it."
        raise file.error(here, f"it is empty, so it would match everything. {fix}")
    file.refuse_empty_values(here, written)


def _check_order(file: YamlFile, bundle: Bundle, platforms: dict[str, Platform]) -> None:
    for kind, order in bundle.order.items():
        profiles = (platforms[name].profile_of(kind) for name in bundle.platforms & {*platforms})
        known = {target for profile in profiles if profile for target in profile.targets}
        for target in order:
            if target not in known:
                raise file.error(
                    ("order", kind), f"no target is {target!r}. {suggest(target, known)}"
                )


def _read_package(
    file: YamlFile, here: Location, image: Image, source: Path, platforms: dict[str, Platform]
) -> Package:
    try:
        package = read_package(source)
    except InputError as error:
        raise file.error((*here, "file"), str(error)) from None
    profiles = (platforms[name].profile_of(image.kind) for name in image.platforms)
    unpacked = any(profile and profile.targets[image.target].unpack_as for profile in profiles)
    if unpacked and len(package.components) != 1:
        raise file.error(
            (*here, "file"),
            f"{image.target} takes one image, and this package has {len(package.components)}. "
            "Name the image's own file.",
        )
    return package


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
