"""Reads `site.yaml`, which says where the database, Temporal, the scheduler and the BMCs are.

`ROLLOUT_*` environment variables override it, with `__` between levels: `ROLLOUT_SCHEDULER__URL`.
"""

import os
import shlex
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from rollout.files.yaml_file import YamlFile, dotted, explain
from rollout.model.device import base_url, is_secure
from rollout.model.documents.tokens import RoleName
from rollout.model.errors import InputError
from rollout.model.ethernet import SwitchDeadlines, SwitchTimes
from rollout.model.rules import KEYS, Rule
from rollout.model.values import Duration, FileModel, Name, written


class TemporalSettings(FileModel):
    address: str | None = None
    namespace: Name = "default"
    ui: Annotated[str, Field(pattern="^https?://")] | None = None  # for links
    binary: Path | None = None
    tls: bool = False  # any of the next six turns it on too
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    server_name: str | None = None
    api_key_env: str | None = None
    api_key_file: Path | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("`cert_file` and `key_file` go together. Add the other.")
        return self


class SchedulerSettings(FileModel):
    kind: Literal["http", "slurm", "kubernetes", "none"]
    # Others' reservations or taints that say how nodes are shared out, and hold nothing.
    not_holds: list[str] = written([])
    rules: list[Rule] = written([])
    # Kubernetes's alone: labels that a node has while we hold it, for other tools to see.
    hold_labels: dict[Name, str] = written({})
    command_prefix: list[str] = written([])
    user: Name | None = None
    agent_answers_within: Duration = written("2m")
    kubeconfig: Path | None = None
    context: str | None = None
    url: str | None = None
    token_env: str | None = None
    token_file: Path | None = None

    @field_validator("url")
    @classmethod
    def _is_url(cls, url: str | None) -> str | None:
        return url and base_url(url)

    @field_validator("rules")
    @classmethod
    def _fit_the_scheduler(cls, rules: list[Rule], info: ValidationInfo) -> list[Rule]:
        kind = info.data.get("kind")
        if rules and kind and kind not in KEYS:
            raise ValueError(f"the scheduler `{kind}` takes no rules. Remove them.")
        foreign = {key: other for other, keys in KEYS.items() if other != kind for key in keys}
        for number, rule in enumerate(rules if kind else (), start=1):
            if key := next((key for key in rule.keys if key in foreign), None):
                raise ValueError(
                    f"rule {number} has `{key}`, which is only for {foreign[key]}. Remove it."
                )
        return rules

    @model_validator(mode="after")
    def _has_url(self) -> Self:
        if self.kind == "http" and not self.url:
            raise ValueError("the http scheduler needs a `url`. Add it.")
        return self

    @property
    def identity(self) -> str:
        """Say which scheduler this is. A new token, for example, doesn't make it another one."""
        where: dict[str, list[object]] = {
            "http": [self.url],
            "slurm": [*self.command_prefix],
            "kubernetes": [self.kubeconfig, self.context],
        }
        return " ".join(str(part) for part in [self.kind, *where.get(self.kind, [])] if part)


Argv = Annotated[list[str], Field(min_length=1)]


class LoginSettings(FileModel):
    username: Annotated[str, Field(pattern="^[^:]+$")] | None = None
    password_env: str | None = None
    password_file: Path | None = None
    password_command: Argv | None = None
    key_file: Path | None = None

    @model_validator(mode="after")
    def _one_password(self) -> Self:
        if sum(map(bool, (self.password_env, self.password_file, self.password_command))) > 1:
            raise ValueError("it names more than one source for its password. Keep one.")
        return self

    @property
    def has_secret(self) -> bool:
        return bool(
            self.password_env or self.password_file or self.password_command or self.key_file
        )


class ServiceSettings(LoginSettings):
    """Says how to log in to one kind of service, and how to verify its identity."""

    platforms: dict[Name, LoginSettings] = written({})
    devices: dict[Name, LoginSettings] = written({})  # by glob
    ca_file: Path | Literal["system"] | None = None
    known_hosts: Path | None = None
    verify_identity: bool = True
    allow_plain_http: bool = False

    @property
    def logins(self) -> dict[str, LoginSettings]:
        """Return every login in this section, keyed by its path below the section."""
        by_platform = {f".platforms.{name}": login for name, login in self.platforms.items()}
        return (
            {"": self} | by_platform | {f".devices.{g}": login for g, login in self.devices.items()}
        )


class SshSettings(ServiceSettings):
    sudo: bool = False


def _or_one_line(data: object) -> object:
    return shlex.split(data) if isinstance(data, str) else data


class EthernetSettings(ServiceSettings):
    """Says how to reach Ethernet switches, and how long their steps take."""

    # For the platform `command`.
    command: (
        Annotated[Argv, BeforeValidator(_or_one_line, json_schema_input_type=Argv | str)] | None
    ) = None
    vrf: Annotated[str, Field(pattern=r"^[\w.:-]+$")] | None = None  # that reaches `image_url`
    idle_gbps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.001
    times: SwitchTimes = written({})
    deadlines: SwitchDeadlines = written({})


class Command(FileModel):
    command: Argv
    deadline: Duration = written("30m")


class Hooks(FileModel):
    after_drain: Command | None = None
    before_power_on: Command | None = None
    after_boot: Command | None = None
    burn_in: Command | None = None


class HealthCommand(Command):
    per: Literal["tray", "pod"] = "tray"
    also_before: bool = True


Notice = Literal[
    "paused",
    "gate",
    "pod_quarantined",
    "switch_quarantined",
    "switch_blocked",
    "ended",
    "stalled",
    "site_fault",
    "site_fault_cleared",
    "job_wanted",
    "job_ended",
]


class Webhook(FileModel):
    url: str | None = None
    url_env: str | None = None  # Slack's URLs are secrets
    url_file: Path | None = None
    format: Literal["json", "slack"] = "json"
    events: list[Notice] = written(list(get_args(Notice)))

    @model_validator(mode="after")
    def _has_one_url(self) -> Self:
        if sum(map(bool, (self.url, self.url_env, self.url_file))) != 1:
            raise ValueError("it needs just one of `url`, `url_env` and `url_file`.")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("its `url` must begin with https:// or http://.")
        return self


class PlatformSettings(FileModel):
    gpus_needed: PositiveInt


class Approvals(FileModel):
    two_person: bool = False  # whoever planned or started a rollout may not approve it


class GroupAccess(FileModel):
    role: RoleName
    fabrics: list[Name] = written([])


def _or_only_a_role(data: object) -> object:
    return {"role": data} if isinstance(data, str) else data


_Access = Annotated[
    GroupAccess, BeforeValidator(_or_only_a_role, json_schema_input_type=GroupAccess | RoleName)
]


class OidcSettings(FileModel):
    """Says whose tokens the HTTP API accepts besides its own, and what each group may do."""

    issuer: str
    audience: Name
    groups: Annotated[dict[Name, _Access], Field(min_length=1)]
    name_claim: Name = "email"
    groups_claim: Name = "groups"
    ca_file: Path | None = None

    @field_validator("issuer")
    @classmethod
    def _is_secure(cls, url: str) -> str:
        if not is_secure(url):
            raise ValueError("it must begin with https://, or anyone on the way could forge keys.")
        return url


class ApiSettings(FileModel):
    oidc: OidcSettings | None = None
    requests_per_minute: PositiveInt = 1200  # for each caller


class Site(FileModel, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ROLLOUT_", env_nested_delimiter="__", env_ignore_empty=True
    )

    database: str | None = None
    temporal: TemporalSettings = written({})
    scheduler: SchedulerSettings | None = None
    bmc: ServiceSettings = written({})
    nvos: ServiceSettings | None = None
    ssh: SshSettings | None = None
    ethernet: EthernetSettings = written({})
    image_store: Path | None = None
    image_url: str | None = None
    hooks: Hooks = written({})
    health: dict[Name, HealthCommand] = written({})
    webhooks: dict[Name, Webhook] = written({})
    platforms: dict[Name, PlatformSettings] = written({})
    policy: Path | None = None  # the default, whose windows and approvals always apply
    approvals: Approvals = written({})
    api: ApiSettings = written({})
    accept_new_serials: bool = False
    speed: Annotated[float, Field(gt=0, le=100_000)] = 1.0

    @property
    def services(self) -> dict[str, ServiceSettings]:
        sections = {"bmc": self.bmc, "nvos": self.nvos, "ssh": self.ssh}
        if any(login.has_secret for login in self.ethernet.logins.values()):
            sections["ethernet"] = self.ethernet
        return {name: section for name, section in sections.items() if section}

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
        site = Site(**data)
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
    if file and site.scheduler and site.scheduler.rules:
        for number, rule in enumerate((data.get("scheduler") or {}).get("rules") or ()):
            file.refuse_empty_values(("scheduler", "rules", number, "match"), rule.get("match"))
    return site
