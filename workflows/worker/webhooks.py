"""Send events to webhooks. They come from the event log, so a dead webhook delays no rollout."""

import asyncio
from http import HTTPStatus

import aiohttp
import structlog
from yarl import URL

from rollout.control.state import outbox
from rollout.control.state.outbox import Notice
from rollout.db.locks import SITE
from rollout.files.proxies import proxy_for
from rollout.files.site import Webhook
from rollout.model.errors import InputError
from rollout.report.notices import notice_text, slack_message
from rollout.runtime.connections import Runtime

log = structlog.get_logger()

# Seconds. The query is cheap, and operators should hear of a failure promptly.
_POLL_EVERY = 1.0
# This is well under the outbox's claim, so no other worker sends the same notice meanwhile.
_TIMEOUT = aiohttp.ClientTimeout(total=10)
# These mean that the endpoint works but will never accept this message, so it is not retried.
_REFUSALS = (400, 413, 415, 422)


class WebhookSender:
    """A sender delivers each webhook's events in order, with one task for each webhook."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database
        self._registered: set[str] | None = None
        self._sending: dict[str, asyncio.Task[None]] = {}

    async def run_forever(self) -> None:
        try:
            while True:
                try:
                    await self._begin_sending()
                except Exception as error:  # a bad site.yaml, or a database's restart
                    log.debug("webhooks must wait", error=str(error))
                await asyncio.sleep(_POLL_EVERY)
        finally:
            for task in self._sending.values():
                task.cancel()

    async def _begin_sending(self) -> None:
        webhooks = self._runtime.home.site.webhooks
        if self._registered != webhooks.keys():
            await self._database.run_locked(SITE, outbox.register_webhooks, list(webhooks))
            self._registered = set(webhooks)
        for name, webhook in webhooks.items():
            if name in self._sending and self._sending[name].done():
                self._sending.pop(name).result()
            if name not in self._sending:
                self._sending[name] = asyncio.create_task(self._send_all(name, webhook))

    async def _send_all(self, name: str, webhook: Webhook) -> None:
        while await self._database.run_read(outbox.next_notice, name, webhook.events):
            if notice := await self._database.run_locked(
                SITE, outbox.claim_notice, name, webhook.events
            ):
                is_done = await self._send(name, webhook, notice)
                await self._database.run_locked(SITE, outbox.record_delivery, name, notice, is_done)

    async def _send(self, name: str, webhook: Webhook, notice: Notice) -> bool:
        """Post a notice, and return False if it should be retried.

        The URL may be a secret, so neither it nor an error that quotes it is logged.
        """
        home = self._runtime.home
        text = notice_text(notice.rollout, notice.bundle, notice.event, notice.details)
        body = slack_message(text)
        if webhook.format == "json":
            about = {"rollout": notice.rollout, "bundle": notice.bundle, "text": text}
            body = {**notice.details, **about}
            body |= {"id": notice.id, "event": notice.event, "at": notice.at.isoformat()}
        try:
            url = webhook.url or home.secret(
                f"webhooks.{name}.url", webhook.url_env, webhook.url_file
            )
            async with self._runtime.http.post(
                url or "",
                json=body,
                timeout=_TIMEOUT,
                allow_redirects=False,
                proxy=proxy_for(URL(url or "")),
            ) as response:
                status = response.status
        except (aiohttp.ClientError, TimeoutError, ValueError, InputError) as error:
            why = str(error) if isinstance(error, InputError) else type(error).__name__
            log.warning("a webhook can't be reached", webhook=name, error=why)
            return False
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            log.warning("a webhook refused a notice", webhook=name, status=status)
        return status < HTTPStatus.MULTIPLE_CHOICES or status in _REFUSALS
