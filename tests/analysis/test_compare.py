import json
import math

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import ray_eval
from ray_eval.analysis.passages import gains
from ray_eval.cli.main import app
from ray_eval.store.opening import open_store
from tests.support import pages, runs, tiny
from tests.support.engines import Formula, uniform

# Of one length, so that the paired interval is the textbook's.
TEXTS = [letter * 50 for letter in "abcdefghijklmnopqrst"]
RECORDS = [{"text": text, "kind": "early" if text < "k" else "late"} for text in TEXTS]


def change(ids):
    """Late letters get dearer, and early ones move either way."""
    return np.where(ids >= ord("k"), 0.2 + (ids - ord("k")) / 100, (ids % 2 - 0.5) / 10)


@pytest.fixture
def score(tmp_path):
    def score(model, engine, *arguments, records=RECORDS, tokenizer=None, weights="", **keywords):
        tokenizer = tokenizer or tiny.byte_tokenizer("eos")
        source = runs.without_weights(tmp_path / model, tokenizer, weights=model + weights)
        job = runs.job_in(tmp_path, records, *arguments, domain_field="kind", **keywords)
        with runs.using(engine):
            results = ray_eval.run(job | {"models": {"source": source, "name": model}})
        return results["evaluation_id"][0]

    return score


@pytest.fixture
def compare(tmp_path):
    return lambda a, b: ray_eval.compare(a, b, tmp_path / "out").row(0, named=True)


def test_it_is_the_paired_t_test(score, compare, tmp_path):
    score("a", Formula(lambda ids: ids[1:] / 10))
    key = score("b", Formula(lambda ids: ids[1:] / 10 + change(ids[1:])))
    row, ids = compare("a", "b"), np.array([ord(text[0]) for text in TEXTS])
    test = stats.ttest_rel(ids / 10 + change(ids), ids / 10)
    expected = np.array([change(ids).mean(), *test.confidence_interval()])
    for name, values in ("ppl_ratio", np.exp(expected)), ("bpb_delta", expected / math.log(2)):
        assert [row[name + end] for end in ("", "_low", "_high")] == pytest.approx(values)
    assert row["p_value"] == pytest.approx(test.pvalue)
    assert row["ppl_delta"] == pytest.approx(math.exp(ids.mean() / 10) * math.expm1(expected[0]))
    assert {d["domain"]: d["is_flagged"] for d in row["domains"]} == {"early": False, "late": True}
    assert [document["document_id"] for document in row["moved_most"][:2]] == ["19", "18"]
    assert row["moved_most"][0]["bits_delta"] == pytest.approx(50 * 0.29 / math.log(2))

    command = ["compare", "a", key[:6], "--out", str(tmp_path / "out")]
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout) == [row]
    printed = CliRunner().invoke(app, command).stdout
    assert f"{row['ppl_ratio']:.4f} ({row['ppl_ratio_low']:.4f} – " in printed
    assert "late *" in printed


def test_across_tokenizers_only_bits_per_byte_are_compared(score, compare):
    records = [{"text": "the cat sat " * n + "on the mat", "kind": "k"} for n in range(1, 11)]
    score("bytes", uniform(256), records=records)
    score("words", uniform(2), records=records, tokenizer=tiny.byte_fallback_tokenizer())
    row, words = compare("bytes", "words"), sum(3 * n + 3 for n in range(1, 11))
    assert row["bpb_delta"] == pytest.approx(words / sum(len(r["text"]) for r in records) - 8)
    assert (row["ppl_ratio"], row["ppl_delta"], row["tokens"]) == (None, None, None)
    assert "Only bits per byte" in row["notes"][0]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"context": 8}, "context 16 and 8; stride 8 and 4"),
        ({"protocol": "chunked"}, "protocol sliding and chunked"),
        ({"protocol": "packed"}, "join none and eos"),
        ({"max_windows": 9}, "max_windows None and 9"),
        ({"records": [r | {"text": r["text"] + "\r"} for r in RECORDS]}, "share no document"),
    ],
)
def test_two_models_that_were_scored_unlike_are_refused(score, compare, other, named):
    score("a", uniform())
    score("b", uniform(), **other)
    with pytest.raises(ray_eval.InputError, match=named):
        compare("a", "b")


@pytest.mark.parametrize(
    ("other", "shared"),
    [
        ({"max_documents": 9}, range(9)),
        ({"records": [{"text": "new", "kind": "late"}, *RECORDS[:2:-1]]}, range(3, 20)),
        ({"records": RECORDS + RECORDS[:1]}, range(20)),
    ],
)
def test_results_are_paired_on_the_documents_that_they_share(
    score, compare, tmp_path, other, shared
):
    score("a", Formula(lambda ids: ids[1:] / 10))
    score("b", Formula(lambda ids: ids[1:] / 10 + change(ids[1:])), **other)
    row = compare("a", "b")
    changes = change(np.array([ord(TEXTS[number][0]) for number in shared]))
    assert row["ppl_ratio"] == pytest.approx(math.exp(changes.mean()))
    assert row["p_value"] == pytest.approx(stats.ttest_1samp(changes, 0).pvalue)
    assert f"on the {len(shared)} documents that they share" in row["notes"][0]

    store = open_store(str(tmp_path / "out"))
    a, b = (store.result(row[name]) for name in ("reference_id", "evaluation_id"))
    for passage in gains(a, b, 1, 1000, store) or pytest.fail("no passage"):
        letter = np.array([ord(passage.pieces[0].text)])
        assert np.diff(passage.bits) == pytest.approx(50 * change(letter) / math.log(2))


def test_of_several_texts_the_one_that_both_scored_or_else_the_last_is_taken(score, compare):
    score("a", uniform(), records=RECORDS[:12])
    last = score("a", uniform(), records=RECORDS[:15])
    score("a", uniform(), max_documents=3)
    score("b", uniform())
    assert compare("a", "b")["reference_id"] == last
    same = score("a", uniform())
    assert compare("a", "b")["reference_id"] == same


def test_one_model_under_two_contexts(score, compare):
    engine = Formula(lambda ids: np.full(len(ids) - 1, 16 / len(ids)))
    short, long = score("m", engine, context=8), score("m", engine, context=16)
    assert compare(short, long)["ppl_ratio"] == pytest.approx(1 / math.e)
    with pytest.raises(ray_eval.InputError, match=f"(?s)Several evaluations.*{short}.*{long}"):
        compare("m", "m")
    with pytest.raises(ray_eval.InputError, match="did not score the same text"):
        compare(short, score("m", engine, "single-pass"))


def test_unlike_versions_are_told(score, compare, tmp_path):
    keys = score("a", uniform()), score("b", uniform())
    store = open_store(str(tmp_path / "out"))
    for version, key in enumerate(keys, start=1):
        store.write_result(
            store.result(key).to_row() | {"versions": json.dumps({"torch": version})}
        )
    assert compare("a", "b")["notes"] == [
        "They were scored with different versions: torch 1 and 2."
    ]


def test_a_name_that_has_meant_two_models_or_none_is_refused(score, compare):
    score("a", uniform())
    old, new = (score("b", uniform(), weights=name) for name in ("old", "new"))
    with pytest.raises(ray_eval.InputError, match=f"(?s)Several evaluations.*{old}.*{new}"):
        compare("a", "b")
    with pytest.raises(ray_eval.InputError, match="no evaluation or model 'c'"):
        compare("a", "c")


def test_models_of_unlike_limits_are_compared_unless_contexts_were_asked_for(tmp_path, capsys):
    models = [
        {
            "name": name,
            "source": runs.without_weights(
                tmp_path / name, tiny.byte_tokenizer("eos"), max_position_embeddings=limit
            ),
        }
        for name, limit in (("a", 16), ("b", 32))
    ]
    job = runs.job_in(tmp_path, ["x" * 100, "y" * 100], context=None) | {"models": models}
    with runs.using(Formula(lambda ids: np.full(len(ids) - 1, 32 / len(ids)))):
        ray_eval.run(job)
    assert "cannot be compared" not in capsys.readouterr().err
    (row,) = ray_eval.compare("a", "b", job["out"]).to_dicts()
    assert row["ppl_ratio"] == pytest.approx(1 / math.e)
    assert row["notes"][0].startswith("a had a context of 16 tokens, and b of 32.")
    assert "32 tokens for b, and 16 for a" in pages.said(job["out"], "show")

    with runs.using(uniform()):
        asked = ray_eval.run(job | {"models": models[1], "protocols": {"context": 24}})
    with pytest.raises(ray_eval.InputError, match="in one job, with --context 16"):
        ray_eval.compare("a", asked["evaluation_id"][0], job["out"])
