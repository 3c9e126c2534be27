"""Headless Chromium through Playwright, for the tests of our pages."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

NAMES = ["chromium", "chromium-browser", "google-chrome", "chrome"]
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # no name is ever looked up
]


@contextmanager
def open_page(width=1100, height=800):
    """A blank page. The block fails if a script throws, or asks for anything that is not on this machine."""
    executable = next(filter(None, map(shutil.which, NAMES)), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    faults = []

    def note_outside(request):
        address = urlsplit(request.url)
        if address.scheme not in ("file", "data", "blob", "about") and address.hostname != "127.0.0.1":
            faults.append(f"the page asked for {request.url}")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS, timeout=120_000)
        try:
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(60_000)
            page.on("pageerror", lambda error: faults.append(f"a script failed: {error}"))
            page.on("request", note_outside)
            yield page
        finally:
            browser.close()
    assert not faults


@pytest.fixture
def page():
    """`open_page` as a fixture; a test module imports it by name."""
    with open_page() as blank:
        yield blank
