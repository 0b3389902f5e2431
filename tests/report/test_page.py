import re

import numpy as np

from ray_eval.report.page.writing import page_of
from ray_eval.store.store import Store
from tests.conftest import needs_chromium
from tests.support import browser
from tests.support.stored import add_result


def test_an_empty_store_says_so(tmp_path):
    page = page_of(Store.open(str(tmp_path), create=True))
    assert ("no finished evaluation" in page, "<section" in page) == (True, False)


@needs_chromium
def test_two_hundred_models_stay_short_and_sections_without_data_are_left_out(tmp_path):
    draw = np.random.default_rng(0)
    for number in range(200):
        add_result(tmp_path, f"team/model-{number}", draw.normal(3, 0.1, 40), domains=20)
    store = Store.open(str(tmp_path))
    store.write_report(page := page_of(store))
    assert re.findall('<section id="(.*)"', page) == [
        "leaderboard",
        "domains",
        "documents",
        "records",
    ]
    assert len(page.encode()) < 10**6
    with browser.opened(tmp_path / "report.html") as shown:
        assert shown.evaluate("document.documentElement.scrollHeight") < 4000
        rows = shown.locator("#leaderboard tbody tr:visible")
        assert rows.count() == 15
        shown.click("#leaderboard label")
        assert rows.count() == 200
