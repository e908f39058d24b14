"""A real Chromium, and the chat page in it."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

pytest.register_assert_rewrite("tests.server.page.driver")

from tests.server.page.driver import Script, Window  # noqa: E402
from tests.support.waiting import PATIENCE  # noqa: E402

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must end before other modules' tests begin."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("Chromium is not on PATH.")
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS) as browser,
    ):
        yield browser


@pytest.fixture
def window(browser):
    with browser.new_context(reduced_motion="reduce") as context:
        window = Window(context)
        yield window
    window.check()


@pytest.fixture
def chat(window, client):
    return window.open(client)


@pytest.fixture
def script(model, engine, monkeypatch):
    return Script(model, engine, monkeypatch)
