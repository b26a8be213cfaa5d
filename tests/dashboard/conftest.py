import contextlib
import re
import threading

import pytest
from browsing import find_program
from playwright.sync_api import expect, sync_playwright

from jobdsl.dashboard.server import DashboardServer

# Only prevents a broken test from hanging.
TIMEOUT_MS = 45_000
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Not session-scoped: Playwright keeps an event loop running, which would interfere with other tests.
@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium", "chromium-browser")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page. The test fails on a script error or a content security policy violation."""
    errors = []

    def record_error(error):
        if "/static/" not in (error.stack or ""):  # Errors from JupyterLab's scripts are ignored.
            errors.append(error.stack)

    def record_console_message(message):
        if is_dashboard_error(message):
            errors.append(message.text)

    def open_page(width=1300, **settings):
        settings = {"viewport": {"width": width, "height": 1400}, "timezone_id": "UTC"} | settings
        context = contexts.enter_context(browser.new_context(**settings))
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", record_error)
        page.on("console", record_console_message)
        return page

    with contextlib.ExitStack() as contexts:
        yield open_page
    assert errors == []


def is_dashboard_error(message):
    is_from_page = re.search(r"/(jobdsl/)?\?(token|home)=", message.location["url"])
    return is_from_page and re.search("Security Policy|TypeError", message.text)


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture
def serve():
    """Return a function that serves a session's dashboard."""

    def serve(session):
        server = servers.enter_context(DashboardServer(session))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.callback(server.shutdown)
        return server

    with contextlib.ExitStack() as servers:
        yield serve


@pytest.fixture
def server(session, serve):
    return serve(session)
