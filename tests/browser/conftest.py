import os
import shutil

import pytest

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
PHONE_CONTEXT_OPTIONS = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="session")
def browser():
    """Yield a headless Chromium that all tests share."""
    from playwright.sync_api import sync_playwright

    executable_names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if not (executable := next(filter(None, map(shutil.which, executable_names)), None)):
        pytest.fail("These tests need Chromium on the PATH, or its path in CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def open_report(browser):
    """Yield a function that opens a report. A script error or a network request fails the test."""
    contexts, errors = [], []

    def open_page(path, phone=False):
        contexts.append(browser.new_context(offline=True, **PHONE_CONTEXT_OPTIONS if phone else {}))
        page = contexts[-1].new_page()
        page.on("pageerror", errors.append)
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url),
        )
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not errors
