"""`site.yaml`: where the database, Temporal, the scheduler and the BMCs are.

`ROLLOUT_*` environment variables override it, with `__` between levels: `ROLLOUT_SCHEDULER__URL`.
"""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from rollout.files.yaml_file import YamlFile, dotted, explain
from rollout.model.device import base_url
from rollout.model.errors import InputError
from rollout.model.values import FileModel, Name, written


class TemporalSettings(FileModel):
    address: str | None = None
    namespace: Name = "default"
    binary: Path | None = None


class SchedulerSettings(FileModel):
    kind: Literal["http", "none"]
    url: str | None = None
    token_env: str | None = None
    token_file: Path | None = None

    @field_validator("url")
    @classmethod
    def _is_url(cls, url: str | None) -> str | None:
        return url and base_url(url)

    @model_validator(mode="after")
    def _has_url(self) -> Self:
        if self.kind == "http" and not self.url:
            raise ValueError("the http scheduler needs a `url`. Add it.")
        return self


class BmcSettings(FileModel):
    username: Annotated[str, Field(pattern="^[^:]+$")] = "admin"
    password_env: str | None = None
    password_file: Path | None = None
    ca_file: Path | None = None
    verify_tls: bool = True
    allow_plain_http: bool = False


class PlatformSettings(FileModel):
    gpus_needed: PositiveInt


class Site(FileModel, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ROLLOUT_", env_nested_delimiter="__", env_ignore_empty=True
    )

    database: str | None = None
    temporal: TemporalSettings = written({})
    scheduler: SchedulerSettings | None = None
    bmc: BmcSettings = written({})
    platforms: dict[Name, PlatformSettings] = written({})
    speed: Annotated[float, Field(gt=0, le=100_000)] = 1.0

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load_site(path: Path) -> Site:
    file = YamlFile(path) if path.exists() else None
    data = file.data if file else {}
    # BaseSettings would take these as its own options.
    if file and (private := [key for key in data if key.startswith("_")]):
        raise file.error((private[0],), "unknown key. Remove it.")
    try:
        return Site(**data)
    except SettingsError as error:
        raise InputError(
            f"A ROLLOUT_* variable: {error}. Set one key at a time, like ROLLOUT_SCHEDULER__URL."
        ) from None
    except ValidationError as error:
        location, problem = explain(error.errors()[0])
        variable = "ROLLOUT_" + "__".join(map(str, location)).upper()
        if variable in os.environ:
            raise InputError(f"{variable}: {problem}") from None
        if file:
            raise file.error(location, problem) from None
        raise InputError(f"The ROLLOUT_* variables: {dotted(location)}: {problem}") from None
