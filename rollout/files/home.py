"""Locates and loads one site's settings and state."""

import os
import re
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from rollout.clock import Clock
from rollout.files.platforms import load_platforms
from rollout.files.site import SchedulerSettings, Site, load_site
from rollout.files.text import read_text
from rollout.model.errors import InputError, suggest
from rollout.model.platform import Platform

if TYPE_CHECKING:
    from rollout.model.policy import Policy


class Home:
    """Gives access to a site's home directory.

    Settings are read once, so make a new `Home` to see changes.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or platformdirs.user_data_path("rollout")).expanduser().absolute()
        self.site_file = self.path / "site.yaml"
        self.temporal = self.path / "temporal"

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{self.path}: {error.strerror}. Name a writable directory with --home."
            ) from None

    @cached_property
    def site(self) -> Site:
        return load_site(self.site_file)

    @property
    def clock(self) -> Clock:
        return Clock(self.site.speed)

    @property
    def images(self) -> Path:
        return self.resolve(self.site.image_store or Path("images"))

    @property
    def database_url(self) -> str:
        return self._url_of(self.site.database)

    @property
    def has_database(self) -> bool:
        """Return whether there is a database to open, without creating one."""
        return (self.path / "inventory.db").exists() or bool(self.site.database)

    def _url_of(self, named: str | None) -> str:
        return named or f"sqlite:///{self.path / 'inventory.db'}"

    @cached_property
    def platforms(self) -> dict[str, Platform]:
        platforms = load_platforms(self.path)
        for name, changes in self.site.platforms.items():
            place = f"{self.site_file}: platforms.{name}"
            if name not in platforms:
                raise InputError(f"{place}: unknown platform. {suggest(name, platforms)}")
            if changes.gpus_needed > platforms[name].gpus:
                raise InputError(f"{place}: set gpus_needed to {platforms[name].gpus} or less.")
            platforms[name] = platforms[name].model_copy(update=changes.model_dump())
        return platforms

    @property
    def policy(self) -> "Policy":
        """Read the site's default policy. A worker runs for months, so it is not cached."""
        from rollout.files.yaml_file import load
        from rollout.model.policy import Policy

        if self.site.policy is None:
            return Policy()
        try:
            return load(self.resolve(self.site.policy), Policy)
        except InputError as error:
            raise InputError(f"{self.site_file}: policy: {error}") from None

    @property
    def scheduler(self) -> SchedulerSettings:
        if self.site.scheduler is None:
            raise InputError(
                f"{self.site_file}: no scheduler is set. Add `scheduler: {{kind: slurm}}`, or "
                "kubernetes or http, or `scheduler: {kind: none}` if this fleet runs no jobs."
            )
        return self.site.scheduler

    def database_url_whatever_else_is_wrong(self) -> str:
        """Return the database URL, even if the rest of site.yaml can't be read.

        Commands that need only the database use this, so that a typo can't hold them up.
        """
        try:
            return self.database_url
        except InputError:
            named = os.environ.get("ROLLOUT_DATABASE") or self._database_line()
            if not (named or (self.path / "inventory.db").exists()):
                raise
            return self._url_of(named)

    def _database_line(self) -> str | None:
        """Read the `database` setting on its own. Raise if that is the line with the mistake."""
        text = read_text(self.site_file) if self.site_file.exists() else ""
        lines = re.findall(r"(?m)^(\w+)\s*:(.*)$", text)
        if not any(get_close_matches(key, ["database"], cutoff=0.75) for key, _ in lines):
            return None
        for key, value in lines:
            if key == "database" and (url := re.match(r"""\s*["']?(\w[\w+]*://[^\s"']+)""", value)):
                return url[1]
        return load_site(self.site_file).database

    def resolve(self, path: Path) -> Path:
        """Resolve a path from `site.yaml`, which is relative to the home."""
        return self.path / path.expanduser()

    def secret(self, key: str, variable: str | None, file: Path | None) -> str | None:
        """Read a secret from its environment variable or its file. `key` names it in errors."""
        place = f"{self.site_file}: {key}"
        if variable and file:
            raise InputError(f"{place}_env and {key}_file are both set. Keep one.")
        if variable:
            if not os.environ.get(variable):
                raise InputError(f"{place}_env: {variable} is not set. Export it.")
            return os.environ[variable]
        if file:
            try:
                return self.resolve(file).read_text(encoding="utf-8-sig").rstrip("\r\n")
            except (OSError, UnicodeDecodeError) as error:
                why = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
                raise InputError(f"{place}_file: {file}: {why}. Check the path.") from None
        return None
