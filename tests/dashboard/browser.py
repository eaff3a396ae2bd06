"""The system's Chromium."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PROGRAM = os.environ.get("SPLICE_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    assert PROGRAM, "Install chromium, or name it in SPLICE_CHROMIUM."
    # Browsers trust loopback as they do HTTPS. This name gives the same server as plain HTTP is seen elsewhere.
    names = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=PROGRAM, args=[*QUIET, "--no-proxy-server", names])


@contextmanager
def signed_in(browser, server, token=None, url=None, **options):
    with browser.new_context(**{"viewport": {"width": 1280, "height": 800}} | options) as context:
        page = context.new_page()
        page.goto(url or server.url)
        page.get_by_label("Token").fill(token or server.token)
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("button", name="Sign out").wait_for()
        yield page
