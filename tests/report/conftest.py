import pytest

from tests.conftest import needs_chromium
from tests.support import browser

needs_firefox = pytest.mark.skipif(not browser.FIREFOX, reason="Firefox is not on PATH")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(browser.chromium, marks=needs_chromium),
        pytest.param(browser.firefox, marks=[needs_firefox, pytest.mark.long]),
    ],
)
def launched(request):
    with request.param() as page:
        yield page


@pytest.fixture
def page(launched):
    """No test may leave it with a complaint, or have it ask for anything but its own file."""
    launched.complaints.clear()
    yield launched
    assert launched.complaints == []
    assert [url for url in launched.requests if "/report.html" not in url] == []
