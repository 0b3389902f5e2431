"""What the page's scripts compute, against `ray-eval compare`."""

import itertools
import tarfile

import numpy as np
import pytest

import ray_eval
from ray_eval.core.fingerprints import digest
from ray_eval.report.page import packing
from tests.conftest import REPOSITORY
from tests.lm_eval_tasks import conftest as lm_eval
from tests.lm_eval_tasks.test_metrics import CODE, QUIZ
from tests.pipeline.test_emitted import chat
from tests.pipeline.test_turn_parts import costing, step
from tests.support import chat_templates, pages, sampled, tasks
from tests.support.chat_templates import assistant
from tests.support.corpora import letters
from tests.support.engines import Formula, scrambled_loss
from tests.support.pages import check_comparison, written
from tests.support.stored import add_result

DRAW = np.random.default_rng(0)
BASE = DRAW.normal(3, 0.5, 60)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """In the first of three domains, `near` is surely worse than `base`."""
    out = tmp_path_factory.mktemp("models")
    harm = np.where(np.arange(60) < 20, 0.03, 0) + DRAW.normal(0, 0.03, 60)
    texts = np.arange(60) + int(digest("f")[:8], 16)
    grown = [*(BASE + harm)[:4:-1], 9, 9]

    def default(revision):
        return {"is_default_context": True, "revision": revision, "full_context_share": 0.5}

    rows = [
        add_result(out, "base", BASE, 3),
        add_result(out, "near", BASE + harm, 3),
        add_result(out, "outlier", BASE + harm + (np.arange(60) == 7), 3),
        add_result(out, "twin", BASE + DRAW.normal(0, 1e-7, 60), 3),
        add_result(out, "short-tokens", BASE + 0.2 + harm, 3, tokens=200),
        add_result(out, "lossy", BASE + harm, 3, bytes_lost=5, bpb=None),
        add_result(out, "longer", BASE, 3, context=16, revision="other"),
        add_result(out, "grown", grown, 3, texts=[*texts[:4:-1], 1, 2], corpus_fingerprint="g"),
        add_result(out, "own-16", BASE + harm, 3, context=16, stride=8, **default("1")),
        add_result(out, "own-8", BASE, 3, **default("2")),
        add_result(out, "withdrawn", BASE + 1, 3, withdrawn="it is wrong"),
        *(add_result(out, f"one-{n}", [n], corpus="one", corpus_fingerprint="1") for n in (2, 3)),
    ]
    written(out)
    return out, {row["model"]: row for row in rows}


@pytest.mark.parametrize(
    "pair",
    ["base near", "near base", "base twin", "base lossy", "one-2 one-3"],
)
def test_two_models_on_the_same_tokens(page, models, pair):
    out, rows = models
    # The twins' difference is what is left when all but its last digits cancel.
    check_comparison(page, out, *map(rows.get, pair.split()), rel=1e-5 if "twin" in pair else 1e-8)


@pytest.mark.parametrize(
    ("pair", "told"),
    [
        ("base grown", "on the 55 documents that they share. base scored 60, and grown 57."),
        ("own-8 own-16", "own-8 had a context of 8 tokens, and own-16 of 16."),
    ],
)
def test_another_text_or_default_context_is_paired_and_told(page, models, pair, told):
    out, rows = models
    row = check_comparison(page, out, *map(rows.get, pair.split()))
    assert told in row["notes"][0]
    assert told in page.text(".warning")


@pytest.mark.parametrize("pair", ["base outlier", "outlier base"])
def test_an_outlier_widens_either_end(page, models, pair):
    out, rows = models
    check_comparison(page, out, *map(rows.get, pair.split()), rel=1e-8)


def test_across_tokenizers_a_lower_perplexity_that_misleads_is_warned_of(page, models):
    out, rows = models
    row = check_comparison(page, out, rows["base"], rows["short-tokens"])
    assert (row["reference_bytes_per_token"], row["bytes_per_token"]) == (4, 2)
    assert [cells[-1] for cells in page.rows("#sides")] == ["4.00", "2.00"]
    (warning,) = (note for note in row["notes"] if "disagree" in note)
    assert "short-tokens has the lower perplexity only because its tokens are shorter" in warning
    assert warning in page.text(".warning")
    assert warning in pages.said(out, "compare", "base", "short-tokens")
    assert "disagree" not in pages.said(out, "compare", "withdrawn", "base") + str(
        ray_eval.compare("base", "near", out)["notes"].to_list()
    )


@pytest.mark.parametrize(
    ("pair", "reason"),
    [
        ("base longer", "context 8 and 16"),
        ("base withdrawn", "is withdrawn: it is wrong"),
        ("lossy short-tokens", "tokenizer of lossy loses text"),
        ("base one-2", "share no document"),
    ],
)
def test_what_compare_refuses_the_page_refuses(page, models, pair, reason):
    out, rows = models
    a, b = (rows[name]["evaluation_id"] for name in pair.split())
    with pytest.raises(ray_eval.InputError, match=reason):
        ray_eval.compare(a, b, out)
    page.open(out / "report.html", view="compare", a=a, b=b)
    assert (reason in page.text(".finding"), page.each("table")) == (True, [])


def test_samples_are_paired_by_their_weights(page, tmp_path):
    bench = sampled.Bench(tmp_path, sampled.records(2500))
    whole = bench.run("whole")
    rows = [bench.run(f"s{n}", 1 + n / 50, precision=0.02, seed=n // 3) for n in (1, 2, 3)]
    assert all(row["share_scored"] < 0.5 for row in rows)
    written(bench.out)
    for a, b in (whole, rows[0]), (rows[0], whole), rows[:2], rows[1:]:
        check_comparison(page, bench.out, a, b)
    page.open(bench.out / "report.html", view="models")
    marked = [f"{row['model']}\n{row['share_scored']:.1%} sample" for row in rows]
    assert [cells[1] for cells in page.rows("#results")] == ["whole", *marked]


def test_chats_are_compared_on_the_parts_that_both_have(page, tmp_path):
    records = [chat(assistant("a" * n, *["f"] * (n % 2))) for n in range(5, 15)]
    step(tmp_path, records, 1, costing())
    step(tmp_path, records, 2, costing(end=17.1, call=3))
    step(tmp_path, records, 3, costing(end=9), chat_templates.tokenizer(chat_templates.CHATML))
    out = tmp_path / "out"
    written(out)
    first, *others = ray_eval.open(out).results.sort("step").collect().to_dicts()
    for other in others:
        assert check_comparison(page, out, first, other)["ppl_ratio"] > 1.2
        assert "is worse than" in page.text(".finding")


@pytest.mark.long
def test_a_few_long_documents_are_paired_by_blocks(page, tmp_path):
    records = [{"text": letters(5000 * n), "kind": f"k{n}"} for n in (1, 2, 4)]
    bench = sampled.Bench(tmp_path, records)
    cut = {"job": {"protocols": {"context": 512}}}
    engine = Formula(scrambled_loss)
    a, b = bench.run("a", 1, engine=engine, **cut), bench.run("b", 2, engine=Formula(_by_id), **cut)
    written(bench.out)
    assert check_comparison(page, bench.out, a, b)["cluster_unit"] == "block"


def _by_id(ids):
    return ids[1:] / 30


class Answering(Formula):
    def score(self, windows):
        return [own | {"is_greedy": own["logprob"] > -1} for own in super().score(windows)]


def test_tasks_are_ranked_by_accuracy_and_compared_by_their_answers(page, tmp_path):
    quiz = [one | {"kind": f"k{n % 2}"} for n, one in enumerate(tasks.quiz(700, length=2))]
    bench = sampled.Bench(tmp_path, quiz)
    rows = [
        bench.run(
            f"s-{step}",
            step,
            engine=Answering(lambda ids, step=step: scrambled_loss(ids + step)),
            model={"series": "s", "step": step},
            **({"precision": 0.1} if step == 1 else {}),
        )
        for step in (1, 2, 3)
    ]
    assert rows[0]["share_scored"] < 1
    file = written(bench.out)
    for a, b in itertools.pairwise(rows):
        assert check_comparison(page, bench.out, a, b)["flipped"]

    page.open(file)
    best = max(rows, key=lambda row: row["acc"])
    assert f"an accuracy of {best['acc']:.2%}" in page.text("main")
    assert page.rows("#leaderboard")[0][2].startswith(f"{best['acc']:.2%}")
    pages.settle(page)
    titles = [title.split(",")[0] for title in page.each("#training h3 small")]
    assert titles[:3] == ["answer bits/byte", "answer share", "accuracy"]
    assert "Off the scale" not in page.text("#training")
    page.open(file, view="model", result=best["evaluation_id"])
    assert "chance\n33.33%" in page.text(".scores")


@pytest.mark.long
def test_a_store_of_format_1_opens_whole(page, tmp_path):
    with tarfile.open(REPOSITORY / "tests/releases/3a555a6/store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    file, opened = written(out := tmp_path / "out"), ray_eval.open(out)
    results = opened.results.collect()
    page.open(file, view="models")
    assert len(page.rows("#results")) == len(results)
    page.open(file)
    assert len(page.each("#gates .case")) == opened.comparisons.collect()["verdict"].count() > 0
    assert page.each("#regressions .case, #earlier .case")
    ids = opened.changes.select("reference_id", "evaluation_id").collect().row(0)
    check_comparison(page, out, *(results.filter(evaluation_id=i).row(0, named=True) for i in ids))


@pytest.mark.long
def test_a_full_page_keeps_the_leaders_and_says_what_it_lacks(page, tmp_path, monkeypatch):
    base = DRAW.normal(3, 0.5, 3000)
    rows = [
        add_result(tmp_path, f"m{n}", base + DRAW.normal(n / 100, 0.05, len(base)), 2)
        for n in range(8)
    ]
    monkeypatch.setattr(packing, "ROOM", room := written(tmp_path).stat().st_size - 190_000)
    assert written(tmp_path).stat().st_size <= room
    # Each loss is then kept to 7 digits.
    check_comparison(page, tmp_path, rows[0], rows[1], rel=1e-5)
    a, b = rows[0]["evaluation_id"], rows[4]["evaluation_id"]
    page.open(tmp_path / "report.html", view="compare", a=a, b=b)
    assert page.text(".finding").endswith(f"run ray-eval compare {a} {b} --out {tmp_path}")
    assert (page.rows("#sides")[1][1], page.each("#overall")) == (f"{rows[4]['bpb']:.4f}", [])


def test_a_task_of_lm_eval_with_an_accuracy_of_its_own(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    metrics = lm_eval.listing("acc") + lm_eval.listing("<b>", higher_is_better=False)
    code = f"{CODE}\ndef both(*given):\n    return {{'acc': share(*given), '<b>': 2}}"
    source = lm_eval.write_task(
        tmp_path, "own", QUIZ, code, process_results="utils.both", metric_list=metrics
    )
    models = [lm_eval.save_model(tmp_path / str(seed), seed) for seed in range(2)]
    a, b = ray_eval.run(lm_eval.job_of(models, source, tmp_path / "out")).to_dicts()
    file = written(tmp_path / "out")
    assert check_comparison(page, tmp_path / "out", a, b)["flipped"]
    page.open(file, view="model", result=a["evaluation_id"])
    shown = [f"{a[name]:.4f}" for name in ("acc", "acc_low", "acc_high")]
    own, other = page.rows("#own-metrics")
    assert own == ["acc", *shown]
    assert other[0].split() == ["<b>", "lower", "is", "better"]
