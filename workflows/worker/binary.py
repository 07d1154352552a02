"""Find or fetch the `temporal` program, without needing root, Docker or conda."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs
import structlog
from filelock import AsyncFileLock

from rollout.model.errors import InputError

log = structlog.get_logger()

CLI_VERSION = "1.7.0"


def _log_fetching() -> None:
    log.warning("fetching the Temporal server, once", version=CLI_VERSION)


async def temporal_binary(
    setting: Path | None = None, on_fetch: Callable[[], None] = _log_fetching
) -> Path:
    """Find or fetch the Temporal program.

    It tries the setting, PATH, the user's cache, conda-forge and the SDK's own download, in turn.
    """
    if setting:
        if not (setting.is_file() and os.access(setting, os.X_OK)):
            raise InputError(f"site.yaml: temporal.binary: {setting} is not a program. Correct it.")
        return setting
    if on_path := shutil.which("temporal"):
        return Path(on_path)
    cache = platformdirs.user_cache_path("rollout", ensure_exists=True)
    binary = cache / f"temporal-{CLI_VERSION}"
    async with AsyncFileLock(cache / "temporal.lock"):
        if not binary.exists():
            on_fetch()
            await _fetch(cache / "download", binary)
    return binary


async def _fetch(scratch: Path, binary: Path) -> None:
    failures = []
    for source in (_from_conda_forge, _from_temporal):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            (await source(scratch)).replace(binary)
            return
        except Exception as error:  # the two libraries' errors share no narrower base
            failures.append(str(error).strip().partition("\n")[0])
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    raise InputError(
        f"The Temporal CLI could not be fetched ({'; '.join(failures)}). "
        "Put `temporal` on PATH, or name it with temporal.binary in site.yaml."
    )


async def _from_conda_forge(scratch: Path) -> Path:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [f"temporalio-cli=={CLI_VERSION}"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    prefix = scratch / "prefix"
    await rattler.install(records, prefix, cache_dir=scratch / "packages", show_progress=False)
    return prefix / "bin" / "temporal"


async def _from_temporal(scratch: Path) -> Path:
    """Fetch the program through the SDK, for platforms that conda-forge lacks.

    The SDK downloads it only as part of starting a server, so this starts one and stops it.
    """
    from temporalio.testing import WorkflowEnvironment

    server = await WorkflowEnvironment.start_local(
        download_dest_dir=str(scratch), dev_server_download_version=f"v{CLI_VERSION}"
    )
    await server.shutdown()
    return next(path for path in scratch.iterdir() if path.is_file())
