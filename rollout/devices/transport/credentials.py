"""Find the login for each device. Secrets are read when needed, and held only in memory."""

import asyncio
import hashlib
import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from rollout.devices.errors import LoginError
from rollout.devices.transport.commands import fill_in, run_command
from rollout.files.home import Home
from rollout.files.site import LoginSettings
from rollout.model.device import Device
from rollout.model.errors import InputError
from rollout.model.ethernet import Switch

# Real seconds. This allows for a slow secret store, without letting a hung one stall a device.
_COMMAND_TIMEOUT = 60.0
# Real seconds. Caching spares the secret store, and a rotated password is still picked up soon.
_CACHED_FOR = 300.0
# A scan asks for thousands of logins together, and must not start a process for each at once.
_COMMANDS_AT_ONCE = 16


@dataclass(frozen=True)
class Login:
    username: str
    password: str | None = field(repr=False)
    key_file: Path | None = None

    async def digest(self) -> str:
        """Return a short name for this login that is safe to store."""
        return await asyncio.to_thread(_digest, repr((self.username, self.password, self.key_file)))


@lru_cache(maxsize=1024)
def _digest(secret: str) -> str:
    """Hash slowly and keep only 32 bits, so that a stolen digest doesn't identify a password."""
    return hashlib.scrypt(secret.encode(), salt=b"rollout login", n=2**14, r=8, p=1, dklen=4).hex()


class Keyring:
    """A keyring reads passwords as site.yaml directs, and remembers them to hide them in output."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._answers: dict[tuple[str, ...], tuple[float, asyncio.Task[str]]] = {}
        self._command_slots = asyncio.Semaphore(_COMMANDS_AT_ONCE)
        self.secrets: set[str] = set()

    @property
    def variables(self) -> set[str]:
        """Name the environment variables that hold secrets, to hide them from a site's commands."""
        site = self._home.site
        names = {
            login.password_env
            for service in site.services.values()
            for login in service.logins.values()
        }
        names |= {"ROLLOUT_DATABASE", site.scheduler.token_env if site.scheduler else None}
        names |= {site.temporal.api_key_env}
        names |= {webhook.url_env for webhook in site.webhooks.values()}
        return {name for name in names if name}

    def scrub(self, text: str) -> str:
        """Replace every known secret in the text with `***`."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text

    def check(self) -> None:
        """Raise InputError unless every password that needs no command can be read."""
        site = self._home.site
        has_only_switches = site.model_fields_set & {"bmc", "ethernet"} == {"ethernet"}
        for service, settings in site.services.items():
            if service == "bmc" and has_only_switches:
                continue
            if not any(login.has_secret for login in settings.logins.values()):
                raise InputError(self._no_password(service))
            for place, login in settings.logins.items():
                self._stored(service + place, login)

    async def digest(self) -> str:
        """Return a value that changes when any login in site.yaml, or its stored password, does."""
        logins = [
            (service, place, login.model_dump_json(), self._stored(service + place, login))
            for service, settings in self._home.site.services.items()
            for place, login in settings.logins.items()
        ]
        return await asyncio.to_thread(_digest, repr(logins))

    async def login(self, service: str, device: Device | Switch, platform: str) -> Login:
        """Return the device's own login if it has one, else its platform's, else the site's."""
        settings = self._home.site.services.get(service)
        if settings is None:
            raise LoginError(self._no_password(service))
        own = [login for glob, login in settings.devices.items() if fnmatchcase(device.name, glob)]
        choices = [*own, *filter(None, [settings.platforms.get(platform)]), settings]
        username = next((login.username for login in choices if login.username), "admin")
        chosen = next((login for login in choices if login.has_secret), None)
        if chosen is None:
            raise LoginError(self._no_password(service))
        try:
            password = self._stored(service, chosen)
        except InputError as error:
            raise LoginError(str(error)) from None
        if chosen.password_command:
            values = {"device": device.name, "pod": device.pod, "platform": platform}
            password = await self._ask(tuple(fill_in(chosen.password_command, values)))
        return Login(username, password, chosen.key_file and self._home.resolve(chosen.key_file))

    def _no_password(self, service: str) -> str:
        return (
            f"{self._home.site_file}: no password is named for {service}. "
            f"Set {service}.password_env, password_file or password_command."
        )

    def _stored(self, place: str, login: LoginSettings) -> str | None:
        password = self._home.secret(f"{place}.password", login.password_env, login.password_file)
        self.secrets.update([password] if password else [])
        return password

    async def _ask(self, argv: tuple[str, ...]) -> str:
        """Get a password from a command.

        A command that many devices share runs once for them all.
        """
        asked_at, answer = self._answers.get(argv, (0.0, None))
        failed = answer and answer.done() and (answer.cancelled() or answer.exception())
        if answer is None or failed or time.monotonic() > asked_at + _CACHED_FOR:
            answer = asyncio.create_task(self._run(argv))
            self._answers[argv] = (time.monotonic(), answer)
        return await asyncio.shield(answer)

    async def _run(self, argv: tuple[str, ...]) -> str:
        async with self._command_slots:
            ran = await run_command(argv, {}, _COMMAND_TIMEOUT, self._home.path, with_stderr=False)
        password = ran.output.rstrip("\r\n")
        if ran.failure or not password:
            # What it printed may be a secret, so it is not shown.
            raise LoginError(f"the password_command {argv[0]} {ran.failure or 'printed nothing'}")
        self.secrets.add(password)
        return password
