"""Open an emulated site's sockets, all on loopback."""

import ssl
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web

from rollout.emulator.hardware import Tray
from rollout.model.errors import InputError

if TYPE_CHECKING:
    from rollout.emulator.certificates import Authority
    from rollout.emulator.hosts import Host

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_BACKLOG = 4096  # a whole replica's devices connect at once
_NEEDS_EXTRA = "--tls and --whole-rack need the `ssh` extra: pip install '.[ssh]'"


class Listeners(AsyncExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rollout-site-")))
        self.authority: Authority | None = None
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._hosts: dict[str, Host] = {}

    async def web(self, handler: Handler, port: int = 0, certified_as: str | None = None) -> str:
        """Serve HTTP, or HTTPS with a certificate for `certified_as`, and return the URL."""
        runner = web.ServerRunner(web.Server(handler, access_log=None), shutdown_timeout=1)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        context = self._context(certified_as) if certified_as else None
        try:
            await web.TCPSite(
                runner, "127.0.0.1", port, backlog=_BACKLOG, ssl_context=context
            ).start()
        except OSError as error:
            raise InputError(f"--port {port}: {error.strerror}. Choose another.") from None
        return f"{'https' if context else 'http'}://127.0.0.1:{runner.addresses[0][1]}"

    async def ssh(self, tray: Tray) -> str:
        """Serve a device's SSH, and return the address."""
        try:
            from rollout.emulator.hosts import Host
        except ImportError:
            raise InputError(_NEEDS_EXTRA) from None
        host = self._hosts[tray.name] = Host(tray, self.disk(tray))
        port = await host.listen()
        self.callback(host.close)
        return f"127.0.0.1:{port}"

    def disk(self, tray: Tray) -> Path:
        return self.scratch / tray.name

    def change_identity(self, name: str) -> None:
        """Give a device a new certificate and host key."""
        if self.authority:
            self.authority.issue(name, self._contexts[name])
        if name in self._hosts:
            self._hosts[name].change_key()

    def _context(self, name: str) -> ssl.SSLContext:
        try:
            from rollout.emulator.certificates import Authority
        except ImportError:
            raise InputError(_NEEDS_EXTRA) from None
        self.authority = self.authority or Authority(self.scratch)
        context = self._contexts[name] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.authority.issue(name, context)
        return context
