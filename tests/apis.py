"""`rollout api` for tests, and a way to send any test's commands through it."""

import os
import re
import secrets
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import requests

from rollout.clock import utc_now
from rollout.db.database import Database
from rollout.db.tables import TokenRow
from rollout.db.tokens import PREFIX, digest_of
from rollout.files.home import Home
from rollout.service.roles import Principal

from forking import forked

# These start a server or need no site, so they run where they are typed.
_ALWAYS_LOCAL = {"api", "db", "demo", "emulate", "init", "schema", "serve", "worker"}


class Api:
    def __init__(self, home, process, url):
        self.home, self.process, self.url = home, process, url

    def token(self, name, role="admin", fabrics=(), lasts=timedelta(days=1)):
        """Store a token directly, so that the command log has only what the test did."""
        token, now = PREFIX + secrets.token_urlsafe(32), utc_now()
        row = TokenRow(digest=digest_of(token), name=name, role=role, fabrics=list(fabrics))
        row.created_at, row.created_by, row.expires_at = now, "a test", now + lasts
        database = Database.open(Home(self.home).database_url_whatever_else_is_wrong())
        with database.write() as session:
            session.add(row)
        database.engine.dispose()
        return token

    def __call__(self, token, method, path, headers=(), **options):
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        with requests.Session() as http:
            http.trust_env = False
            return http.request(method, self.url + path, headers=headers, timeout=90, **options)

    def from_a_laptop(self, token):
        """In this block, commands go through the API."""
        return mock.patch.dict(os.environ, ROLLOUT_URL=self.url, ROLLOUT_TOKEN=token)

    @property
    def log(self):
        return (self.home / "api.log").read_text()


@contextmanager
def running_api(home, *arguments):
    home.mkdir(parents=True, exist_ok=True)
    command = ["--home", str(home), "api", "--port=0", *map(str, arguments)]
    with forked(command, home / "api.log") as (process, said):
        assert said.startswith(b"ready"), (home / "api.log").read_text()
        yield Api(home, process, re.search(r"http\S+", said.decode())[0])


class Detour(ExitStack):
    """Sends commands through an API in their home, as the local user with the role admin."""

    current = None

    def __init__(self):
        super().__init__()
        self._key = None

    @contextmanager
    def for_command(self, home, arguments):
        """Yield the home to give the command, in which there is nothing."""
        if not arguments or arguments[0] in _ALWAYS_LOCAL:
            yield home
            return
        # A server has the environment that it began with, and a test may change a password.
        key = (home, *sorted(i for i in os.environ.items() if i[0] != "PYTEST_CURRENT_TEST"))
        if key != self._key:
            self.close()
            self._api = self.enter_context(running_api(home))
            self._key, self._token = key, self._api.token(Principal.local().name)
        with self._api.from_a_laptop(self._token):
            yield home.with_name("laptop")
        assert not home.with_name("laptop").exists()
