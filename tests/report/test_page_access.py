"""The page by keyboard and by touch, in dark mode and on small screens."""

from urllib.parse import parse_qs

import numpy as np
import pytest

from ray_eval.store.opening import open_store
from tests.conftest import needs_chromium
from tests.report.test_page import night
from tests.support import browser
from tests.support.legibility import cut_numbers, least_contrast
from tests.support.pages import cut_off, written
from tests.support.processes import wait_until
from tests.support.stored import add_result

pytestmark = needs_chromium

STEPS = range(143_000, 145_000, 250)
PLOT = "#training .u-over"
FOCUSED = "document.activeElement"
PIXELS = """(() => {
  const copy = new OffscreenCanvas(one.width, one.height).getContext("2d");
  copy.drawImage(one, 0, 0);
  return copy.getImageData(0, 0, one.width, one.height).data.join();
})()"""
# Notes each label that a canvas draws beyond its edges.
WATCH_LABELS = """
  window.cutLabels = [];
  const { fillText } = CanvasRenderingContext2D.prototype;
  CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
    const { actualBoundingBoxLeft: left, actualBoundingBoxRight: right } = this.measureText(text);
    if (x - left < 0 || x + right > this.canvas.width) cutLabels.push(text);
    fillText.call(this, text, x, y);
  };
"""


@pytest.fixture(scope="module")
def page():
    with browser.chromium(has_touch=True) as launched:
        launched.page.add_init_script(WATCH_LABELS)
        yield launched


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Two runs with long names, in 20 domains. The last step of each is a regression."""
    out = tmp_path_factory.mktemp("access")
    draw = np.random.default_rng(0)
    base = draw.normal(3, 0.5, 60)
    rows = []
    for series, offset in ("llama_small_baseline_restarted", 0), ("wider_mlp", 2):
        for step in STEPS:
            losses = base + offset + 0.1 * (step == STEPS[-1]) + draw.normal(0, 0.002, len(base))
            name = f"{series}/global_step{step}"
            rows.append(add_result(out, name, losses, 20, series=series, step=step))
    night(open_store(str(out), writes=True), rows)
    return written(out)


def chosen(page):
    return parse_qs(page.evaluate("location.hash.slice(1)"))


def top_of(page, selector):
    return page.each(selector, "one.getBoundingClientRect().top")[0]


def test_a_pill_moves_the_focus_to_its_section_and_back_returns(page, file):
    page.open(file, training="ppl")
    page.tab_to(".tallies a[href='#regressions']")
    page.press("Enter", "Tab")
    assert page.evaluate(f"{FOCUSED}.closest('section').id") == "regressions"
    assert top_of(page, "#regressions") == pytest.approx(0, abs=1)
    assert chosen(page)["training"] == ["ppl"]
    page.page.go_back()
    page.settle()
    assert page.evaluate(f"[{FOCUSED}.hash, scrollY]") == ["#regressions", 0]

    page.load(f"{file.as_uri()}#regressions")
    assert page.evaluate(f"{FOCUSED}.id") == "regressions"


@pytest.mark.parametrize("width", [320, pytest.param(1280, marks=pytest.mark.long)])
def test_the_tray_hides_no_focused_row_and_compare_is_one_tab_away(page, file, width):
    page.open(file, width, view="models")
    page.tab_to("td input")
    page.strike(" ")
    is_clear = (
        f"{FOCUSED}.closest('tr').getBoundingClientRect().bottom"
        " <= document.querySelector('.tray').getBoundingClientRect().top + 1"
    )
    for _ in range(2 * len(STEPS) - 1):
        page.tab_to("td input")
        assert page.evaluate(is_clear)
    for _ in range(8):
        page.strike("Shift+Tab")
    page.press(" ", "Tab")
    ticked = page.each("td :checked", "one.value")
    page.press("Enter")
    assert [chosen(page)[name][0] for name in ("view", "a", "b")] == ["compare", *ticked]


def test_a_finger_zooms_into_the_end_of_a_curve(page, file):
    def zoom():
        (ends,) = (value for name, (value,) in chosen(page).items() if name.endswith(".zoom"))
        return list(map(int, ends.split("~")))

    page.open(file, 320)
    start = page.place(PLOT, 5 / 7)
    page.touch(start, (319, start[1]))
    assert zoom() == [STEPS[5], STEPS[-1]]

    page.open(file, 320)
    page.touch(page.place(PLOT, 0.98))
    assert page.each("#training .readout")[0] == f"step {STEPS[-1]:,}"
    for _ in range(3):
        page.touch(page.place("#training [aria-label='Zoom in']"))
    assert zoom() == list(STEPS[-2:])
    assert page.evaluate("cutLabels") == []


@pytest.mark.parametrize("view", ["summary", "models", "compare", "details"])
def test_no_number_is_cut_and_all_text_has_contrast(page, file, view):
    page.open(file, view=view)
    page.each("details", "one.open = true")
    for width in 1280, 768, 320:
        page.resize(width)
        page.settle()
        assert (cut_numbers(page), cut_off(page), page.evaluate("cutLabels")) == ([], [], [])
    for scheme in "dark", "light":
        page.switch_to(scheme)
        assert least_contrast(page)[0] >= 4.5


@pytest.mark.long
def test_a_list_shows_the_whole_name_that_is_chosen(page, file):
    page.open(file, 320, view="compare")
    page.page.select_option("select[name=a]", index=3)
    page.settle()
    names = page.each("select", "one.selectedOptions[0].text")
    drawn = page.each(".field", "getComputedStyle(one, '::after').content")
    assert [text.split('"')[1] for text in drawn] == names


def test_a_copied_address_and_dark_mode_keep_the_place(page, file):
    fold = "#regressions details"

    def place():
        is_focused = page.evaluate(f"{FOCUSED}.matches('{fold} a.button')")
        return page.each(fold, "one.open"), is_focused, pytest.approx(top_of(page, fold), abs=2)

    def has_colour(red, green, blue):
        return page.each("#training canvas", f"{PIXELS}.includes('{red},{green},{blue},255')")[0]

    page.open(file)
    page.click(f"{fold} summary")
    page.tab_to(f"{fold} a.button")
    page.evaluate("scrollBy(0, 123)")
    before = place()
    assert before[:2] == ([True, False], True)
    wait_until(lambda: "at" in chosen(page) and "focus" in chosen(page))
    page.page.wait_for_timeout(200)  # for the last of them
    page.load(page.evaluate("location.href"))
    assert place() == before

    assert has_colour(0x25, 0x63, 0xD9)
    page.switch_to("dark")
    try:
        assert place() == before
        assert (has_colour(0x25, 0x63, 0xD9), has_colour(0x6E, 0xA0, 0xFF)) == (False, True)
    finally:
        page.switch_to("light")
