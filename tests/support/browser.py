"""Headless Chromium, which is found on PATH."""

import contextlib
import shutil

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
_QUIET = "gpu", "quic", "background-networking", "component-update", "sync"


@contextlib.contextmanager
def opened(file, width=1200):
    """The page, with `complaints` from its console and the `requests` that it made."""
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "Chromium is not installed"
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in _QUIET]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
        page.complaints, page.requests = [], []
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda what: page.complaints.append(str(what)))
        page.on("request", lambda request: page.requests.append(request.url))
        page.goto(file.as_uri())
        yield page
        browser.close()
