"""From records to tables, on models whose answers have a closed form."""

import math
import re

import numpy as np
import polars as pl
import pytest

from ray_eval import EvaluationError
from ray_eval.corpus import tokens
from ray_eval.executors import local
from ray_eval.store.store import Store
from tests.support import reference, runs, tiny
from tests.support.corpora import letters, round_the_limit
from tests.support.engines import Formula, scrambled_loss, uniform

TEXTS = round_the_limit(16)
KINDS = ("none", "eos", "has-bos", "adds-bos")


@pytest.fixture(scope="module")
def tokenizers():
    return {kind: tiny.byte_tokenizer(kind) for kind in KINDS}


@pytest.fixture
def evaluate(tmp_path, tokenizers):
    def evaluate(records, engine, *arguments, kind="eos", **settings):
        return runs.evaluate(tmp_path, records, tokenizers[kind], engine, *arguments, **settings)

    return evaluate


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("protocol", reference.PROTOCOLS)
def test_the_engine_gets_the_protocols_windows(evaluate, monkeypatch, protocol, kind):
    monkeypatch.setattr(tokens, "PART_CHARS", 40)  # parts of a document or two, and an empty one
    engine = Formula(scrambled_loss)
    result = evaluate(["", "", *TEXTS], engine, protocol, kind=kind)["result"]

    expected = reference.windows(protocol, ["", "", *TEXTS], tiny.byte_tokenizer(kind), 16)
    assert [(w.ids.tolist(), w.targets.sum()) for w in engine.seen] == expected
    losses = np.concatenate([scrambled_loss(np.array(ids))[-n:] for ids, n in expected])
    assert (result["windows"], result["tokens"]) == (len(expected), len(losses))
    assert result["nll"] == pytest.approx(losses.sum(), rel=1e-12)
    assert result["nll_se_iid"] == pytest.approx(losses.std(ddof=1) / math.sqrt(len(losses)))


@pytest.mark.parametrize("cap", [{}, {"max_windows": 2}, {"max_documents": 4}])
@pytest.mark.parametrize("protocol", reference.PROTOCOLS)
def test_a_uniform_byte_model_gives_eight_bits_per_byte(evaluate, protocol, cap):
    result = evaluate(["né 𝄞 語" * 9, *TEXTS], uniform(), protocol, kind="none", **cap)["result"]
    assert result["bytes"] == result["tokens"]
    assert result["bpb"] == pytest.approx(8, rel=1e-12)
    assert result["ppl"] == pytest.approx(256, rel=1e-12)
    assert result["words"] is result["word_ppl"] is None  # a first token is never scored


@pytest.mark.parametrize("protocol", ["sliding", "chunked", "packed", "lm-eval", "paloma"])
def test_all_of_the_text_is_counted(evaluate, protocol):
    result = evaluate(TEXTS, uniform(), protocol)["result"]
    assert result["bytes"] == len("".join(TEXTS).encode())
    assert result["chars"] == len("".join(TEXTS))
    assert result["words"] == sum(len(re.split(r"\s+", text)) for text in TEXTS if text)
    assert (result["documents"], result["documents_skipped"]) == (len(TEXTS) - 1, 1)
    assert result["tokens_left_out"] == 0


def test_what_is_left_out_is_not_counted(evaluate):
    tables = evaluate(["ab", "é" * 10], uniform(), "single-pass", 8)
    columns = "tokens", "bytes", "chars", "words", "tokens_left_out"
    assert tables["documents"].select(columns).rows() == [(2, 2, 2, 1, 0), (7, 7, 3, None, 13)]
    assert tables["results"].select(columns).rows() == [(9, 9, 5, None, 13)]


def test_a_cap_that_ends_between_documents_leaves_words_unknown(evaluate):
    result = evaluate(["a b", "c d"], uniform(), max_windows=1)["result"]
    assert (result["tokens"], result["tokens_left_out"], result["words"]) == (3, 3, None)


def test_sums_are_divided_once(evaluate):
    engine = Formula(lambda ids: np.where(ids[1:] == ord("b"), 10, 1))
    assert evaluate(["a" * 100, "b"], engine)["result"]["ppl"] == pytest.approx(math.exp(110 / 101))


def test_the_measures_by_hand(evaluate):
    engine = Formula(lambda ids: -np.log([0.7, 0.5]))
    result = evaluate(["é"], engine)["result"]
    assert result["ppl"] == pytest.approx(1.690, abs=5e-4)
    assert result["bits_per_token"] == result["bpb"] == pytest.approx(-math.log2(0.35) / 2)
    assert result["bpc"] == pytest.approx(-math.log2(0.35))
    assert result["word_ppl"] == pytest.approx(1 / 0.35)


def test_a_word_perplexity_past_the_largest_float_is_null(evaluate):
    assert evaluate(["語" * 100], uniform())["result"]["word_ppl"] is None


def test_too_little_text_gives_no_interval(evaluate):
    result = evaluate(["a"], uniform())["result"]
    unknown = "nll_se", "nll_se_iid", "ppl_low", "ppl_high", "bpb_low", "bpb_high"
    assert [result[name] for name in unknown] == [None] * 6
    assert result["clusters"] == 1


def test_spans_are_cut_by_bytes_and_an_eos_opens_none(evaluate):
    spans = evaluate(["é" * 4096, letters(5000)], uniform(), "packed", 500)["spans"]
    assert spans.select("document_id", "span", "tokens", "bytes").rows() == [
        ("0", 0, 4096, 4096),
        ("0", 1, 4097, 4096),
        ("1", 0, 4096, 4096),
        ("1", 1, 905, 904),
    ]


def test_domains_and_their_macro_average(evaluate):
    records = [
        {"text": t, "meta": {"set": d}}
        for t, d in [("aaa", "x"), ("b", "y"), ("a", "x"), ("c", None)]
    ]
    engine = Formula(lambda ids: ids[1:] - ord("a") + 1)
    tables = evaluate(records, engine, "paloma", domain_field="meta.set")
    assert tables["domains"].select("domain", "documents", "tokens", "nll").rows() == [
        ("x", 2, 4, 4),
        ("y", 1, 1, 2),
        (None, 1, 1, 3),
    ]
    assert tables["result"]["macro_ppl"] == pytest.approx(np.exp([1, 2, 3]).mean())


def test_positions_count_a_document_once_across_shards(evaluate):
    by_context = Formula(lambda ids: np.arange(1, len(ids)))
    tables = evaluate([letters(14), "ab"], by_context, "chunked", 8, shard_tokens=1)
    assert tables["positions"].drop("evaluation_id").rows() == [
        (1, 2, 2, 3, 3),
        (2, 4, 2, 5, 12),
        (4, 8, 1, 8, 44),
    ]


def test_histogram_and_tokens(evaluate):
    engine = Formula(lambda ids: [0.0, 0.3, 0.4, 99.0])
    tables = evaluate([{"id": 7, "text": "abé"}], engine)
    assert tables["histogram"].filter(pl.col("tokens") > 0).drop("evaluation_id").rows() == [
        (0, 0.25, 1),
        (0.25, 0.5, 2),
        (32, None, 1),
    ]
    assert tables["tokens"].select("document_id", "position", "token_id", "nll").rows() == [
        ("7", 0, 97, 0.0),
        ("7", 1, 98, 0.3),
        ("7", 2, 0xC3, 0.4),
        ("7", 3, 0xA9, 99.0),
    ]


def test_documents_with_one_id_stay_apart(evaluate):
    result = evaluate([{"id": "same", "text": letters(9, n)} for n in range(8)], uniform())[
        "result"
    ]
    assert (result["documents"], result["cluster_unit"], result["clusters"]) == (8, "document", 8)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_loss_that_is_not_finite_names_the_document(evaluate, value):
    engine = Formula(lambda ids: np.where(ids[1:] == ord("!"), value, 1))
    with pytest.raises(EvaluationError, match="token 2 of document 'bad'"):
        evaluate([{"id": "good", "text": "ab"}, {"id": "bad", "text": "ab!"}], engine)


@pytest.mark.parametrize(
    ("spoil", "got"),
    [
        (lambda scores: [scores[0], {"logprob": scores[1]["logprob"][1:]}], 2),
        (lambda scores: [scores[0], {"logprob": []}], 0),
        (lambda scores: scores[:1], 0),
    ],
)
def test_missing_logprobs_name_the_window(evaluate, spoil, got):
    engine = uniform()
    engine.score = lambda windows: spoil(uniform().score(windows))
    with pytest.raises(
        EvaluationError, match=f"{got} of 3 log-probs for the window .* document '1'"
    ):
        evaluate(["ab", "abc"], engine)


def test_a_driver_that_is_overtaken_while_it_reduces_spoils_nothing(evaluate, monkeypatch):
    """The other one finishes, and deletes the shards, just before this one copies their tokens."""
    finish, write_table = local.reduce, Store.write_table

    def finish_second(*arguments):
        def after_the_other(*table):
            monkeypatch.setattr(Store, "write_table", write_table)
            assert finish(*arguments) == []
            write_table(*table)

        monkeypatch.setattr(Store, "write_table", after_the_other)
        return finish(*arguments)

    monkeypatch.setattr(local, "reduce", finish_second)
    assert len(evaluate([letters(300)], uniform())["tokens"]) == 300
