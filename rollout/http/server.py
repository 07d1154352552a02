"""Runs the HTTP API and the live page until it is stopped."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path

import uvicorn
import uvloop

from rollout.files.home import Home
from rollout.http.app import make_app
from rollout.model.errors import Invalid
from rollout.processes import stop_signal, tune_for_many_devices
from rollout.service.host import Host

_STOPS_WITHIN = 60  # seconds for the changes in progress, such as a scan, to finish


class _Server(uvicorn.Server):
    capture_signals = nullcontext  # type: ignore[assignment]  # it would end us by the signal


def serve(
    home: Home,
    address: tuple[str, int],
    tls: tuple[Path, Path] | None,
    is_behind_proxy: bool,
    on_ready: Callable[[str], None],
) -> None:
    """Serve at `address`, with `tls` as the certificate's file and the key's."""
    with _listening(*address, is_protected=bool(tls) or is_behind_proxy) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http{'s' * bool(tls)}://{f'[{host}]' if ':' in host else host}:{port}"
        with closing(Host(home)) as site:
            config = uvicorn.Config(
                make_app(site),
                ssl_certfile=tls and tls[0],
                ssl_keyfile=tls and tls[1],
                ssl_keyfile_password="none",  # so that an encrypted key fails, and doesn't prompt
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_graceful_shutdown=_STOPS_WITHIN,
            )
            try:
                config.load()
            except OSError as error:
                raise Invalid(
                    f"--tls-cert and --tls-key: {error.strerror}. Name a certificate and its "
                    "unencrypted key, in PEM."
                ) from None
            tune_for_many_devices()  # for scans
            ready = f"ready: the API and the live page are at {url}"
            uvloop.run(_run(config, listener, lambda: on_ready(ready)))


def _listening(host: str, port: int, is_protected: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (is_protected or ipaddress.ip_address(address[0]).is_loopback):
            raise Invalid(
                f"--host {host}: other machines could read the tokens. Add --tls-cert and "
                "--tls-key, or --behind-proxy if a proxy in front of it provides TLS."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", error)
        raise Invalid(f"--host {host} --port {port}: {why}. Give another.") from None


async def _run(config: uvicorn.Config, listener: socket.socket, ready: Callable[[], None]) -> None:
    server, calls = _Server(config), config.app.state.calls  # type: ignore[union-attr]
    stop, serving = stop_signal(), asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: stop.set())
    ready()  # the socket is listening, so a request waits for its turn
    await stop.wait()
    server.should_exit = calls.is_stopping = True
    await serving
    await asyncio.wait([asyncio.create_task(calls.finish())], timeout=_STOPS_WITHIN)
