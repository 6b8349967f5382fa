import pytest
from playwright.sync_api import sync_playwright

from tests.harness.browser import CHROMIUM, signed_in


# Playwright runs an event loop in this thread, so it must end before other modules start their own.
@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(app, browser):
    with signed_in(browser, app.url) as page:
        yield page
