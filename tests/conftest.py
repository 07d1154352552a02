import json
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

from clusters import NotInstalledError

pytest.register_assert_rewrite("sites")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a test that lacks its server or its data fails."""
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"FAIL_ON_SKIP is set. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _no_settings_from_outside():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ROLLOUT_")]:
            patch.delenv(name)
        yield


def pytest_addoption(parser):
    parser.addoption("--through-api", action="store_true", help="Send every command over HTTP.")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_ways"):
        ways = ["local", pytest.param("http", marks=pytest.mark.slow)]
        metafunc.parametrize("_way", ways, indirect=True)


@pytest.fixture(scope="module")
def _detour():
    from apis import Detour

    with Detour() as detour:
        yield detour


@pytest.fixture(autouse=True)
def _way(request, monkeypatch, _detour):
    """Sends a test's commands through `rollout api`, in the second run of a `both_ways` test."""
    if getattr(request, "param", None) == "http" or request.config.getoption("--through-api"):
        monkeypatch.setattr(type(_detour), "current", _detour)


@pytest.fixture
def make_site(tmp_path):
    from sites import Site

    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            Site(tmp_path / "home", *args, **options)
        )


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the public Redfish captures and firmware packages are not in {folder}")
    return folder


@pytest.fixture
def capture(public_data):
    return lambda name: json.loads((public_data / "redfish" / f"{name}.json").read_text())


def _started(cluster, *arguments, **options):
    try:
        return cluster(*arguments, **options)
    except NotInstalledError as error:
        pytest.skip(str(error))


def _slurms():
    from clusters.slurm import Slurm

    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(_started(Slurm, *args, **options))


make_slurm = pytest.fixture(_slurms, name="make_slurm")
start_slurm = pytest.fixture(_slurms, name="start_slurm", scope="module")  # for tests to share


@pytest.fixture
def make_clos():
    from clusters.frr import Clos

    with ExitStack() as stack:
        yield lambda *size: stack.enter_context(_started(Clos, *size))


@pytest.fixture(scope="module")
def _kubernetes():
    from clusters.kubernetes import Kubernetes

    with _started(Kubernetes, []) as cluster:
        yield cluster


@pytest.fixture
def make_kubernetes(request):
    def make(nodes):
        cluster = request.getfixturevalue("_kubernetes")
        cluster.start_afresh(nodes)
        return cluster

    return make


@pytest.fixture(scope="session")
def postgres():
    from clusters.postgres import Postgres

    with _started(Postgres) as server:
        yield server


@pytest.fixture
def on_postgres(postgres, monkeypatch):
    monkeypatch.setenv("ROLLOUT_DATABASE", postgres.new_database())


@pytest.fixture(params=["sqlite", "postgres"])
def each_database(request):
    if request.param == "postgres":
        request.getfixturevalue("on_postgres")


@pytest.fixture
def chromium():
    def program():
        if found := shutil.which("chromium") or shutil.which("chromium-browser"):
            return found
        raise NotInstalledError("Chromium is not installed. Run `make clusters`.")

    return _started(program)


@pytest.fixture
def browse(chromium):
    """Opens a file in Chromium. Its page may ask for nothing, run nothing and log nothing."""
    from playwright.sync_api import sync_playwright

    @contextmanager
    def opened(path, width=1200):
        noticed = []
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
            # The page's own policy is off, so that a script which got in would be seen to run.
            size = {"width": width, "height": 900}
            page = browser.new_page(offline=True, bypass_csp=True, viewport=size)
            page.on("request", lambda r: r.url == path.as_uri() or noticed.append(r.url))
            for happening in ("console", "pageerror", "dialog"):
                page.on(happening, lambda what: noticed.append(what))
            page.goto(path.as_uri())
            yield page
            browser.close()
        assert noticed == []

    return opened
