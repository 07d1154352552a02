from contextlib import ExitStack

import pytest

from apis import running_api
from sites import ONE_TRAY, Site


@pytest.fixture
def start_api():
    with ExitStack() as stack:
        yield lambda home, *arguments: stack.enter_context(running_api(home, *arguments))


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A served site of two fabrics, with its API. The tests of a module share it."""
    home = tmp_path_factory.mktemp("team") / "home"
    with Site(home, 4, profile=ONE_TRAY, fabrics=2) as site:
        policy = site.policy(waves=[1, "100%"], approve_after=[1])
        site.configure(policy=str(policy.rename(home / "site-policy.yaml")))
        site.configure(api={"requests_per_minute": 10**6})
        with running_api(site.load_both().serve().path) as site.api:
            yield site
