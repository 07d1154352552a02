"""The live page, in a real browser."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import unquote
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

from rollout.emulator import updates
from rollout.emulator.refusal import RefusalError
from rollout.files.home import Home
from workflows.discovery import running_server

import sites
from fleets import job
from forking import forked
from sites import ONE_TRAY, PATIENT, SMALL_PLATFORM, until

pytestmark = pytest.mark.slow

NASTY = "</script></title><img src=x onerror=alert(1)>\"'{{7*7}}\x1b[2J\u202e"
AS_TEXT = "</script></title><img src=x onerror=alert(1)>\"'{{7*7}}\\x1b[2J\\u202e"
# The page rests for 5 s between updates. This shortens that, and lets a test move its clock.
HURRY = """{
  const [wait, now] = [setTimeout, Date.now];
  window.setTimeout = (work, rest) => wait(work, rest === 5000 ? 300 : rest);
  window.later = 0;
  Date.now = () => now() + later;
}"""


@contextmanager
def api(site, port=0):
    """Yields its address."""
    log = site.path / "api.log"
    with forked(["--home", str(site.path), "api", f"--port={port}"], log) as (_, said):
        assert said.startswith(b"ready"), log.read_text()
        yield said.decode().split()[-1]


@pytest.fixture
def tab(chromium, monkeypatch):
    """Its page may break no rule of its policy, throw nothing, and ask no other host."""
    noticed, command = [], sites.rollout

    def in_a_thread(*arguments):  # a command refuses to run under Playwright's event loop
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(command, *arguments).result()

    monkeypatch.setattr(sites, "rollout", in_a_thread)
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1200, "height": 600})
        page.add_init_script(HURRY)
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or noticed.append(r.url))
        page.on("console", lambda m: "Security Policy" in m.text and noticed.append(m.text))
        for happening in ("pageerror", "dialog"):
            page.on(happening, lambda what: noticed.append(what))
        yield page
        browser.close()
    assert noticed == []


def token_for(site, name):
    return site.ok("token", "create", name, "--role", "viewer")["token"]


def sign_in(tab, address, token):
    assert tab.goto(address).status == 401
    tab.fill("[name=token]", token)
    tab.press("[name=token]", "Enter")
    expect(tab.locator("#verdict")).to_be_visible()


def test_a_rollout_is_followed_as_it_runs(make_site, tab, monkeypatch):
    def refuse_one(tray, *arguments):
        if tray.name == "pod-02-c03":
            raise RefusalError(400, "Vendor.1.0.Odd", NASTY)
        return accept(tray, *arguments)

    accept = updates.begin
    monkeypatch.setattr(updates, "begin", refuse_one)
    jobs = [job(NASTY, "pod-01")]
    site = make_site(2, jobs, profile=SMALL_PLATFORM + PATIENT).load_both().serve()
    verdict = tab.locator("#verdict h1")
    with api(site) as address:
        sign_in(tab, address, token_for(site, "ada"))
        expect(verdict).to_have_text("Nothing needs a person")
        tab.evaluate("window.wasNeverReloaded = true")
        with site.restarts_held():
            rollout_id = site.start(
                limits={"failed_devices": "50%"}, training={"allow_pause": True}
            )
            expect(tab.locator("#live .key")).to_contain_text("upgrading")
            assert tab.evaluate("wasNeverReloaded")

            tab.click("#live h3 a")
            expect(verdict).to_have_text(re.compile("Running|left behind"))
            tab.click("#busy summary")
            ui = running_server(Home(site.path)).ui
            expect(tab.locator("#busy a[href*=-upgrade-]").first).to_be_visible()
            links = tab.locator("#temporal a, #busy a[href*=-upgrade-]").evaluate_all(
                "links => links.map(link => link.href)"
            )
            own, listed, pod, *_ = links
            assert listed.startswith(ui)
            assert f'Rollout="{rollout_id}"' in unquote(listed)
            for link in (own, pod):  # the web UI asks this address for the workflow
                with urlopen(link.replace("/namespaces/", "/api/v1/namespaces/")) as reply:
                    assert json.load(reply)["workflowExecutionInfo"]["execution"]

            tab.locator("#fleet").evaluate("section => section.scrollIntoView()")
            site.ok("pause", rollout_id, "--reason", NASTY)
            expect(tab).to_have_title(re.compile("^Needs a person: paused"))
            expect(tab.locator("#verdict")).to_contain_text(AS_TEXT)
            expect(tab.locator("#verdict")).to_contain_text(f"rollout resume {rollout_id}")
            assert tab.locator("#busy").evaluate("list => list.open")
            assert tab.evaluate("scrollY") > 0
            site.ok("resume", rollout_id)

        expect(tab.locator("h1 .badge")).to_have_text(re.compile("complete|partial"))
        expect(verdict).to_have_text("Needs a person: 1 device left behind")
        expect(tab.locator("#repairs")).to_contain_text(AS_TEXT)
        assert AS_TEXT in tab.locator("#timeline").text_content()
        assert tab.locator("img, main script").count() == 0

        tab.click("nav a")
        expect(tab.locator("#ended")).to_contain_text(rollout_id)
        expect(verdict).to_have_text(re.compile("^Needs a person: 1 device"))


def test_an_old_picture_is_never_taken_for_the_present(make_site, tab):
    site = make_site(6, profile=ONE_TRAY).load_both()
    stale, token = tab.locator("#stale"), token_for(site, "ada")

    def expect_stale(why):
        expect(stale).to_be_visible()
        expect(stale).to_contain_text(why)
        expect(tab).to_have_title(re.compile("^OUT OF DATE"))

    def expect_current():
        expect(stale).to_be_hidden()
        expect(tab).to_have_title("Nothing needs a person · Fleet")

    with api(site) as address:
        sign_in(tab, address, token)
        expect_current()
        held = []
        tab.route("**/*", lambda request: held.append(request))  # a server that hangs
        until(lambda: tab.title() and held)  # Playwright delivers events only during a call
        tab.evaluate("later += 60_000")
        expect_stale("No update has arrived")
        held[0].continue_()
        tab.unroute("**/*")
        expect_current()
    expect_stale("can't be reached")

    with api(site, address.rpartition(":")[2]):
        expect_current()
        session = tab.context.cookies()[0]["value"]
        tab.click("text=Sign out")
        expect(tab.locator("[name=token]")).to_be_visible()
        tab.goto(f"{address}/?session={session}")
        expect(tab).to_have_url(f"{address}/")
        with tab.expect_response("**/*") as update:
            pass
        assert update.value.status == 200

        site.ok("token", "revoke", "ada")
        expect_stale("You are signed out")


def test_hostile_names_stay_text_and_fit_a_phone(make_site, tab):
    site = make_site(6, profile=ONE_TRAY)
    name = "<img/src=x/onerror=alert(1)>'{{7*7}}" + "w" * 40
    site.edit(site.files.bundle, lambda bundle: bundle.update(name="b" * 60))
    site.load_both()
    site.ok("target", "set", "b" * 60, "--reason", NASTY)
    site.ok("pin", "add", "--select", "pod=pod-01", "--until", "1d", "--reason", NASTY)
    site.ok("freeze", "add", "f" * 60, "--select", "pod=pod-02", "--until", "1d", "--reason", name)
    site.ok("halt", "--reason", NASTY)
    with api(site) as address:
        tab.set_viewport_size({"width": 390, "height": 800})
        sign_in(tab, address, token_for(site, "ada"))
        expect(tab).to_have_title(re.compile("^Needs a person: everything is halted"))
        expect(tab.locator("#verdict li").first).to_contain_text(AS_TEXT)
        expect(tab.locator("#verdict li code").first).to_have_text("rollout halt --lift")
        expect(tab.locator("#directives")).to_contain_text(AS_TEXT)
        expect(tab.locator("#directives")).to_contain_text(name)
        assert tab.locator("img, main script").count() == 0
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390

        assert tab.goto(f"{address}/rollouts/%3Cimg%20src=x%3E").status == 404
        assert tab.locator("img").count() == 0
