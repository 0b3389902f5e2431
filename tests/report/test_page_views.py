"""What the views Compare and Models offer, and what they keep of the reader's choices."""

import math
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from tests.report.test_passages import scored
from tests.support import runs, tiny
from tests.support.engines import Formula
from tests.support.pages import choose, cut_off, said, written
from tests.support.stored import add_result

DRAW = np.random.default_rng(0)
BASE = DRAW.normal(3, 0.5, 30)


def on(corpus):
    return dict.fromkeys(["corpus", "corpus_fingerprint", "corpus_source"], corpus)


def chosen(page):
    return [label.partition(" ")[0] for label in page.each("select", "one.selectedOptions[0].text")]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """On `news` the order is a, b, c, d, and on `wiki` the reverse. Only a is on `lone`."""
    out, rows = tmp_path_factory.mktemp("views") / "it's a $store", {}
    for n, model in enumerate("abcd"):
        own = BASE + DRAW.normal(0, 0.01, len(BASE))
        rows[model] = add_result(out, model, own + n / 10, tags=["x"], **on("news"))
        rows[model + "-wiki"] = add_result(out, model, own[:8] - n / 10, **on("wiki"))
    rows["lone"] = add_result(out, "a", BASE, **on("lone"))
    return written(out), {name: row["evaluation_id"] for name, row in rows.items()}


def test_compare_opens_on_two_models_that_share_no_leaderboard(page, tmp_path):
    for model, context, luck in ("worse", 8, 0.5), ("better", 16, 0):
        cut = {"context": context, "stride": context // 2, "full_context_share": 0.0}
        add_result(tmp_path, model, BASE + luck + DRAW.normal(0, 0.01, len(BASE)), **cut)
    page.open(written(tmp_path), view="compare")
    finding = page.text(".finding")
    assert finding.startswith("better is better than worse: the bits/byte change is -0.18")
    assert "That is beyond chance." in finding
    assert len(page.rows("#moved")) == 10
    assert "score both again with --keep-tokens" in page.text("#comparison .note")
    assert "had a context" not in page.text("main")  # no document fills either


def test_without_kept_tokens_compare_shows_the_documents_in_which_each_gains(page, tmp_path):
    records = [{"id": "first", "text": ""}, *({"id": c, "text": c * 5} for c in "wxyz")]
    for model, hard, bits in ("a", "y", 4), ("b", "x", 5):
        folder = runs.without_weights(tmp_path / model, tiny.byte_tokenizer("eos"), own=model)
        engine = Formula(lambda ids, h=hard, b=bits: (ids[1:] == ord(h)) * b * math.log(2))
        with runs.using(engine, 2000):
            job = runs.job_in(tmp_path, records) | {"keep_tokens": False}
            ray_eval.run(job | {"models": {"source": folder, "name": model}})
    page.open(written(tmp_path / "out"), view="compare")
    assert page.text(".finding").startswith("a cannot be told from b")
    assert page.each(".passage .text") == ["xxxxx", "yyyyy"]
    assert page.each(".passage .heat.cool", "one.textContent") == ["yyyyy"]  # b is A
    assert "25.0 bits for b" in page.each(".passage h3")[0]
    assert "x xxxxx 0.0 25.0 y yyyyy 20.0 0.0" in said(tmp_path / "out", "compare", "a", "b")


def test_a_result_against_itself_gets_no_verdict(page, store):
    file, ids = store
    page.open(file, view="compare", a=ids["a"], b=ids["a"])
    assert page.text(".finding") == "A and B are both a. Choose another for one of them."
    choose(page, "text", "lone")
    assert page.text(".finding") == "A and B are both a. lone has no other result."


def test_another_corpus_keeps_the_two_models(page, store):
    file, ids = store
    page.open(file, view="compare", a=ids["c"], b=ids["a"])
    choose(page, "text", "wiki")
    assert chosen(page) == ["wiki", "c", "a"]
    assert page.text(".finding").startswith("a is worse than c")
    choose(page, "text", "lone")
    assert page.text(".warning") == "c has no result on lone."
    choose(page, "text", "news")
    assert (chosen(page), page.text(".warning")) == (["news", "c", "a"], "")


def test_the_printed_command_runs_as_it_stands(page, store):
    file, ids = store
    page.open(file, 320, view="compare", a=ids["b"], b=ids["a"])
    program, *words = shlex.split(page.each("#comparison code")[-1])
    assert (program, words[-2:], cut_off(page)) == ("ray-eval", ["--out", str(file.parent)], [])
    assert "a is better than b" in CliRunner().invoke(app, words).stdout


def test_a_gains_in_the_cool_colour_and_b_in_the_warm(page, tmp_path):
    rows = {}
    for model, other, bits in ("x", "y", 4), ("y", "x", 5):  # each finds its own letter easy
        tokenizer = tiny.byte_tokenizer("eos", [(model, model)])
        rows[model] = scored(tmp_path, model, tokenizer, {ord(other): bits}, {"d": "xy"})
    file = written(tmp_path / "out")
    for a, b in "xy", "yx":
        page.open(file, view="compare", a=rows[a]["evaluation_id"], b=rows[b]["evaluation_id"])
        assert page.each(".passage .heat.cool", "one.textContent") == [a]
        assert page.each(".scale span") == [f"{a} saves 8 bits (A)", f"{b} saves 8 bits (B)"]


def test_a_filter_goes_with_its_box(page, store):
    file, ids = store
    page.open(file, view="compare", a=ids["b"], b=ids["a"], **{"moved.find": "nothing"})
    assert page.rows("#moved") == []
    choose(page, "text", "wiki")
    assert (len(page.rows("#moved")), page.each("#moved input")) == (8, [])


def test_a_filter_matches_only_what_is_shown(page, store):
    file, ids = store
    pair = {"view": "compare", "a": ids["b"], "b": ids["a"]}
    page.open(file, **pair)
    shown, exact = page.each("#moved td:last-child", "[one.innerText, one.dataset.value]")[0]
    for word, is_found in (shown, True), (exact[-9:], False):
        page.open(file, **pair, **{"moved.find": word})
        assert bool(page.rows("#moved")) == is_found
    for word, found in (ids["c"][:6], ["c\nx"]), (ids["c"][3:12], []):
        page.open(file, view="models", **{"results.find": word})
        assert [row[1] for row in page.rows("#results")] == found


def test_a_share_near_all_is_told_from_all_in_few_digits(page, store):
    page.open(store[0], view="models")
    shares = [0.9999, 0.99996, 0.999997, 0.999999993, 1]
    texts = f"import('figures').then(({{ written }}) => {shares}.map((one) => written('acc', one)))"
    assert page.evaluate(texts) == ["99.99%", "99.996%", "99.9997%", "> 99.9999%", "100.00%"]
