"""Newer releases of Slurm, unpacked from later Debian suites without installing anything.

A cluster lays one over /usr in a mount namespace of its own, so the machine's programs still work.
"""

import subprocess
import tempfile
from pathlib import Path

from clusters import CACHE

INSTALLED = "22.05"  # Debian 12's own
SUITES = {"24.11": "trixie", "26.05": "forky"}
RELEASES = (INSTALLED, *SUITES)
_PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurmdbd", "munge", "mariadb-server")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def folder_of(release: str) -> Path:
    return CACHE / f"slurm-{release}"


def is_fetched(release: str) -> bool:
    return release == INSTALLED or (folder_of(release) / "fetched").exists()


def _mirror() -> str:
    """Return the address from which this machine gets Debian's packages."""
    subprocess.run(["apt-get", "-qq", "update"], check=True)
    command = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    return subprocess.check_output(command, text=True).split()[0]


def fetch(release: str) -> None:
    """Unpack a release, with every library that it needs."""
    root = folder_of(release)
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        for folder in ("lists/partial", "archives/partial", "none"):
            (work / folder).mkdir(parents=True)
        (work / "status").touch()
        source = f"deb [signed-by={_KEYRING}] {_mirror()} {SUITES[release]} main\n"
        (work / "sources.list").write_text(source)
        settings = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": work / "none",
            "Dir::State::Lists": work / "lists",
            "Dir::State::status": work / "status",
            "Dir::Cache": work,
            "APT::Sandbox::User": "root",
            "APT::Update::Error-Mode": "any",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        download = ["install", "-y", "--download-only", "--no-install-recommends", *_PACKAGES]
        subprocess.run([*apt, *download], check=True)
        for package in (work / "archives").glob("*.deb"):
            # With the later suites' client library, MariaDB refuses slurmdbd every result
            # (error 5027). So the machine's own is left to show through.
            if not package.name.startswith("libmariadb3_"):
                subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    for program in (root / "usr" / "sbin").glob("slurm*-wlm"):
        alias = program.with_name(program.name.removesuffix("-wlm"))
        alias.unlink(missing_ok=True)
        alias.symlink_to(program.name)
    (root / "fetched").touch()
