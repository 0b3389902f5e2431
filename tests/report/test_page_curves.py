"""The colours, rings and crosses of the page's curves."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from ray_eval.report.stored.failures import standing_failures
from ray_eval.report.stored.selection import Selection
from ray_eval.store.opening import open_store
from ray_eval.store.records import Change, Outcome, Run
from tests.support.pages import choose, cut_off, settle, written
from tests.support.stored import add_result

BASE = np.random.default_rng(0).normal(3, 0.5, 30)
STEPS = 100, 200, 300
# Where the red pixels of each chart lie, as shares of the plot's width.
_RED = """{
    const { data } = one.getContext("2d").getImageData(0, 0, one.width, one.height);
    const plot = one.parentNode.querySelector(".u-over");
    const places = new Set();
    for (let n = 0; n < data.length; n += 4) {
        if (data[n] === 0xc2 && data[n + 1] === 0x2a && data[n + 3] === 255) {
            const across = (((n / 4) % one.width) - plot.offsetLeft) / plot.clientWidth;
            places.add(Math.abs(Math.round(6 * across)) / 6);
        }
    }
    return [...places].sort();
}"""


def marks(page):
    """Where each training chart has a ring or a cross, by the first word of its title."""
    settle(page)
    titles = [title.split()[0] for title in page.each("#training h3")]
    return list(zip(titles, page.each("#training canvas", _RED), strict=True))


def add_run(out, night, *outcomes):
    """Each outcome is a model, a corpus and what became of it."""
    store, key = open_store(str(out), writes=True), f"run-{9 - night}"
    started = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(night)
    run = Run(run_id=key, host="h", status="ok", started_at=started)
    store.write_table("runs", key, [Run.to_frame([run])])
    cut = {"protocol": "sliding", "context": 8, "reason": "<b>nan</b> in layer 3"}
    rows = [Outcome(model=m, corpus=corpus, outcome=state, **cut) for m, corpus, state in outcomes]
    store.write_table("outcomes", key, [Outcome.to_frame(rows)])


def add_regressions(out, *changes):
    """Each change is a result's row, and the columns that it has besides."""
    usual = {"against": "previous", "reference": "gone", "reference_id": "gone", "clusters": 30}
    usual |= {"is_overall": True, "is_regression": True, "min_change": 0.01, "p_value": 1e-9}
    usual |= {"ppl_ratio": 1.2, "ppl_ratio_low": 1.1, "ppl_ratio_high": 1.3}
    rows = [Change.from_row(row | usual | own) for row, own in changes]
    open_store(str(out), writes=True).write_table("changes", "run-9", [Change.to_frame(rows)])


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """The run `a` leads on `news`, and `b` on `wiki`. On `news`, b/step-200 is worse in d1 alone.

    a/step-400 failed on `news`, and a later run of another job passed it by.
    """
    out, rows = tmp_path_factory.mktemp("night"), {}
    for corpus, leader in ("news", "a"), ("wiki", "b"):
        text = dict.fromkeys(["corpus", "corpus_fingerprint", "corpus_source"], corpus)
        for size, run in enumerate("ab", 1):
            for step in STEPS:
                losses = BASE + (run != leader) + 10 / step
                if (corpus, run, step) == ("news", "b", 200):
                    losses[10:20] += 0.1
                name, labels = f"{run}/step-{step}", {"series": run, "step": step}
                rows[corpus, name] = add_result(
                    out, name, losses, 3, parameters=10**size, **labels, **text
                )
    add_regressions(out, (rows["news", "b/step-200"], {"is_overall": False, "domain": "d1"}))
    add_run(out, 0, ("a/step-400", "news", "failed"))
    add_run(out, 1, ("b/step-300", "news", "reused"))
    return written(out), rows


def looks(page):
    """Each way in which each run is drawn."""
    stroke = "getComputedStyle(one.querySelector('path')).stroke"
    return set(map(tuple, page.each(".legend button", f"[one.innerText[0], {stroke}]")))


def test_a_run_has_one_colour_in_every_chart(page, night):
    file, rows = night
    page.open(file)
    settle(page)
    assert len(page.each("#sizes figure")) == 2
    seen = looks(page)
    for run in "ab":
        page.open(file, view="model", result=rows["wiki", f"{run}/step-100"]["evaluation_id"])
        seen |= looks(page)
    assert (len(seen), len({colour for _, colour in seen})) == (2, 2)


def test_a_regression_in_one_domain_has_its_own_chart_and_ring(page, night):
    page.open(night[0], 320, at="training-1-bpb-1~0")
    assert marks(page) == [("news", [1]), ("d1", [1 / 3, 1]), ("wiki", [])]
    (top,) = page.each(".has-rings", "one.getBoundingClientRect().top")
    assert abs(top) < 2
    assert "Regressed in part of the text: b/step-200 (d1)." in page.each("#training figure")[0]
    assert cut_off(page) == []
    assert page.each("select[name=domain] option") == ["All", "d1 (regressed)", "d0", "d2"]
    choose(page, "domain", "d2")
    assert marks(page) == [("d2", [1]), ("d2", [])]


def test_a_link_opens_a_model_with_its_curve_on_a_domain(page, night):
    file, rows = night
    key = rows["news", "b/step-200"]["evaluation_id"]
    page.open(file, 320, view="model", result=key, domain="d1")
    (box,) = page.each("#training figure", "one.getBoundingClientRect().toJSON()")
    assert 0 <= box["top"] < box["bottom"] <= 901
    assert marks(page) == [("d1", [0.5])]
    page.point(page.place("#training .u-over"))
    page.settle()
    bits_per_byte = (BASE[10:20].mean() + 1 + 10 / 200 + 0.1) / np.log(2) / 4
    assert page.text("#training .legend b").startswith(f"{bits_per_byte:.4f} (")


def test_a_failed_checkpoint_is_found_and_is_on_its_curve(page, night):
    page.open(night[0], view="models", **{"results.find": "step-400"})
    ((_, model, corpus, *_),) = page.rows("#results")
    assert (model, corpus) == ("a/step-400\nfailed: <b>nan</b> in layer 3", "news")
    page.click("#results td a")
    assert page.text(".warning") == "It failed on news: <b>nan</b> in layer 3"
    assert marks(page) == [("news", [1]), ("wiki", [])]
    page.point(page.place("#training .u-over", 0.99))
    page.settle()
    assert page.each("#training .readout")[0] == "step 400"
    assert page.each("#training .legend b")[0] == "failed"


def test_a_failure_stands_until_it_is_scored(tmp_path):
    for name, series in ("x/checkpoint-1", "x/checkpoint-*"), ("snap_001", "named"):
        add_result(tmp_path, name, BASE + len(name), series=series, step=1)

    def standing():
        failures = standing_failures(Selection(open_store(str(tmp_path))))
        return {(one.model, one.corpus, one.series, one.step) for one in failures}

    second, snap = "x/checkpoint-2", "snap_020"
    failed = (second, "c"), (second, "d"), (snap, None), ("gpt-2", None)
    add_run(tmp_path, 0, *((*one, "failed") for one in failed))
    add_run(tmp_path, 1, (second, "c", "scored"), (snap, None, "waiting"))
    on_d = second, "d", "x/checkpoint-*", 2
    assert standing() == {on_d, (snap, None, "named", 20), ("gpt-2", None, None, None)}
    add_run(tmp_path, 2, (snap, "c", "scored"), ("gpt-2", "c", "reused"))
    assert standing() == {on_d}
