import os
import shutil

import pytest
from harness.kernel import PATIENCE
from playwright.sync_api import expect, sync_playwright

from browser.harness import FrontEnd
from browser.harness_server import Server

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)
    item.add_marker(pytest.mark.xdist_group("browser"))


# Not for the whole session: Playwright keeps an event loop running on this thread, in other tests' way.
@pytest.fixture(scope="package")
def chromium():
    path = os.getenv("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        # In CI, a skip would leave the front end untested and the suite green.
        (pytest.fail if os.getenv("CI") else pytest.skip)("install Chromium, or set CHROMIUM to its path")
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser,
    ):
        yield browser


@pytest.fixture(scope="package")
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def tab(chromium, server):
    with chromium.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
        yield page
    server.reset()


@pytest.fixture
def lab(server, tab):
    return FrontEnd(server, tab)


@pytest.fixture
def notebook7(server, tab):
    return FrontEnd(server, tab, notebook7=True)
