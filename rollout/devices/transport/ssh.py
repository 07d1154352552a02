"""Run commands and copy files on a device's operating system, over SSH and SFTP."""

import asyncio
import shlex
from collections.abc import AsyncIterator, MutableMapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import asyncssh

from rollout.devices.errors import DeviceError, LoginError, NoAnswerError
from rollout.devices.transport.credentials import Login
from rollout.devices.transport.http import LARGEST_REPLY, REPIN
from rollout.model.device import OsAddress

# Real seconds. This allows for a slow login, without waiting long on a host that is down.
_CONNECTS_WITHIN = 30.0
# Real seconds. NVIDIA allows an hour for copying an NVOS image.
_COPIES_WITHIN = 3600.0
# Larger chunks mean fewer round trips, but more memory for each copy under way.
_CHUNK = 256 * 1024


@dataclass(frozen=True)
class Output:
    code: int
    text: str


class _HostKeyCheck(asyncssh.SSHClient):
    """This decides on a host key that no known_hosts file lists, by pinning the first one seen."""

    def __init__(self, pins: MutableMapping[str, str] | None, accept_any: bool) -> None:
        self._pins = pins
        self._accept_any = accept_any

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        if self._accept_any or self._pins is None:
            return self._accept_any
        return self._pins.setdefault("ssh", key.get_fingerprint()) == key.get_fingerprint()


class Shell:
    """A shell is an open SSH connection to one device."""

    def __init__(self, connection: asyncssh.SSHClientConnection, sudo: bool) -> None:
        self._connection = connection
        self._sudo = sudo

    async def run(self, argv: Sequence[str], seconds: float = 120, as_root: bool = False) -> Output:
        """Run a command, and return its exit code and output. Each word is quoted for the shell."""
        command = shlex.join(["sudo", "-n", *argv] if as_root and self._sudo else argv)
        async with (
            asyncio.timeout(seconds),
            self._connection.create_process(
                command, stderr=asyncssh.STDOUT, encoding=None
            ) as process,
        ):
            raw = bytearray()
            while chunk := await process.stdout.read(_CHUNK):
                raw += chunk
                if len(raw) > LARGEST_REPLY:
                    raise DeviceError(f"{argv[0]} printed over {LARGEST_REPLY >> 20} MiB")
            await process.wait_closed()
        if process.exit_status is None:
            raise NoAnswerError(f"the connection was lost while {argv[0]} ran")
        return Output(process.exit_status, raw.decode(errors="replace"))

    async def copy(self, source: Path, destination: str, offset: int, size: int) -> None:
        """Copy `size` bytes of a local file, starting at `offset`, to the device."""
        async with (
            asyncio.timeout(_COPIES_WITHIN),
            self._connection.start_sftp_client() as sftp,
            sftp.open(destination, "wb") as remote,
        ):
            with source.open("rb") as file:
                file.seek(offset)
                for done in range(0, size, _CHUNK):
                    await remote.write(await asyncio.to_thread(file.read, min(_CHUNK, size - done)))

    async def remove(self, path: str) -> None:
        with suppress(asyncssh.SFTPError):
            async with (
                asyncio.timeout(_CONNECTS_WITHIN),
                self._connection.start_sftp_client() as sftp,
            ):
                await sftp.remove(path)


@asynccontextmanager
async def connect(
    address: OsAddress,
    login: Login,
    pins: MutableMapping[str, str],
    known_hosts: Path | None,
    verify: bool,
    sudo: bool,
) -> AsyncIterator[Shell]:
    """Open an SSH connection. The local user's SSH configuration, keys and agent are not used."""
    known: object
    try:
        keys = [asyncssh.read_private_key(login.key_file)] if login.key_file else None
        known = (
            asyncssh.read_known_hosts(str(known_hosts)) if known_hosts and verify else ([], [], [])
        )
    except (OSError, ValueError) as error:
        raise LoginError(f"key_file or known_hosts in site.yaml can't be used: {error}") from None
    try:
        async with asyncssh.connect(
            address.ssh_host,
            address.ssh_port,
            username=login.username,
            password=login.password,
            client_keys=keys,
            known_hosts=known,
            client_factory=lambda: _HostKeyCheck(None if known_hosts else pins, not verify),
            # One way only, since each that fails counts towards a lockout.
            preferred_auth="publickey" if keys else "password",
            config=None,
            agent_path=None,
            x509_trusted_certs=None,
            connect_timeout=_CONNECTS_WITHIN,
            keepalive_interval=30,
        ) as connection:
            yield Shell(connection, sudo)
    except asyncssh.PermissionDenied:
        raise LoginError("it refused our SSH login. Check `ssh` or `nvos` in site.yaml.") from None
    except asyncssh.HostKeyNotVerifiable:
        fix = "Add it to known_hosts." if known_hosts else REPIN
        raise DeviceError(f"its SSH host key is not the one that we trust. {fix}") from None
    except asyncssh.SFTPError as error:
        lost = isinstance(error, asyncssh.SFTPConnectionLost | asyncssh.SFTPNoConnection)
        raise (NoAnswerError if lost else DeviceError)(f"SFTP: {error.reason}") from None
    except (asyncssh.Error, OSError) as error:
        raise NoAnswerError(f"SSH: no answer ({str(error) or 'timed out'})") from None
