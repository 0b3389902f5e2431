"""A reference's states through the store to a candidate, on the torch engine."""

import copy

import numpy as np
import polars as pl
import pytest
import torch

from ray_eval.assignment import BadScores
from ray_eval.engines.base import EngineSpec, load_engine
from tests.support import direct, tiny, two_models
from tests.support.architectures import ARCHITECTURES
from tests.support.corpora import letters
from tests.support.two_models import check_means, nudged

TEXTS = [letters(length) for length in range(40, 100, 3)]
RECORDS = [{"text": text, "kind": "ab"[n % 2]} for n, text in enumerate(TEXTS)]
TOKENIZER = tiny.byte_tokenizer("eos")


@pytest.fixture
def engine_of(tmp_path_factory):
    def engine_of(model, dtype="float32"):
        model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
        return load_engine(EngineSpec("torch", str(folder), dtype, "cpu", tiny.LIMIT))

    return engine_of


@pytest.fixture
def setting(tmp_path):
    tokenizer = direct.converted(TOKENIZER)
    return direct.Setting(tmp_path, RECORDS, tokenizer, context=tiny.LIMIT, domain_field="kind")


@pytest.fixture
def compared(setting, engine_of):
    def compared(p, q):
        setting.score_reference(engine_of(p))
        return setting.score_candidate(engine_of(q)), two_models.token_rows(p, q, TEXTS, TOKENIZER)

    return compared


def test_every_table_matches_a_plain_loop(compared):
    p = tiny.model("llama", vocab_size=5000, initializer_range=1.0)
    tables, tokens = compared(p, nudged(copy.deepcopy(p)))
    row = tables["row"]
    check_means(row, tokens)
    for number, document in enumerate(tables["comparison_documents"].to_dicts()):
        check_means(document, tokens.filter(document=number))
    for parity, domain in enumerate(tables["comparison_domains"].to_dicts()):
        check_means(domain, tokens.filter(pl.col("document") % 2 == parity))
    positions = tables["comparison_positions"].to_dicts()
    assert [position["context_from"] for position in positions] == [1, 2, 4, 8, 16]
    for position in positions:
        ends = position["context_from"], position["context_to"]
        check_means(position, tokens.filter(pl.col("context").is_between(*ends, closed="left")))

    quantiles = [row[f"kld_{name}"] for name in ("median", "p99", "p999", "max")]
    assert quantiles == pytest.approx(np.quantile(tokens["kld"], [0.5, 0.99, 0.999, 1]), rel=1e-3)
    sure = tokens.filter("is_sure")
    assert row["confident_tokens"] == len(sure)
    assert 0 < row["confident_flip_rate"] == pytest.approx(1 - sure["agrees"].mean())

    placed = tokens.with_columns(position=pl.int_range(pl.len()).over("document"))
    # Documents that begin alike give the same distributions, which are listed once.
    contexts = pl.Series([TEXTS[d][:at] for d, at in placed.select("document", "position").rows()])
    distinct = placed.filter(contexts.is_first_distinct())
    assert len(distinct) < len(placed)
    worst = distinct.sort("kld", descending=True).head(5).to_dicts()
    for found, token in zip(tables["worst_tokens"].to_dicts(), worst, strict=False):
        text, at = TEXTS[token["document"]], token["position"]
        assert (found["text_before"], found["token"]) == (text[max(at - 24, 0) : at], text[at])


def test_the_start_of_every_document_is_one_worst_token(compared):
    q = tiny.model("llama")
    q.model.embed_tokens.weight.data[TOKENIZER.eos_token_id] *= -1
    tables, tokens = compared(tiny.model("llama"), q)
    (start,) = tables["worst_tokens"].filter(text_before="")["kld"]
    assert start == pytest.approx(tokens["kld"][0], rel=1e-3)


@pytest.mark.parametrize("architecture", ["gemma2", "granite", "phi", "gpt2"])
def test_the_stored_head_keeps_its_cap_scale_and_bias(compared, architecture):
    p = nudged(tiny.model(architecture, **ARCHITECTURES[architecture]), 0.1)
    tables, tokens = compared(p, tiny.model("llama"))
    check_means(tables["row"], tokens)


@pytest.mark.parametrize("sizes", [(258, 5000), (4100, 2050)])
def test_vocabularies_may_differ_by_padding(compared, sizes):
    tables, tokens = compared(*(tiny.model("llama", vocab_size=size) for size in sizes))
    check_means(tables["row"], tokens)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_against_itself_has_no_divergence_even_at_25_nats(setting, engine_of, dtype):
    engine = engine_of(tiny.model("llama", vocab_size=5000, initializer_range=1.0), dtype)
    setting.score_reference(engine)
    row = setting.score_candidate(engine)["row"]
    assert setting.store.read_table("tokens", "reference")["nll"].max() > 25
    assert (row["ppl_ratio"], row["top1_agreement"], row["rms_dp"]) == (1, 1, 0)
    assert row["kld_max"] < 1e-6


def test_windows_meet_their_own_states_when_scored_one_by_one(setting, engine_of):
    p, q = tiny.model("llama"), nudged(tiny.model("llama"))
    setting.score_reference(engine_of(p))
    row = setting.score_candidate(engine_of(q), one_by_one=True)["row"]
    check_means(row, two_models.token_rows(p, q, TEXTS, TOKENIZER))


def test_a_nan_fails_the_candidate_and_names_the_document(compared):
    q = tiny.model("llama")
    q.model.embed_tokens.weight.data[ord("a")] = torch.nan
    with pytest.raises(BadScores, match=r"of document '0' is nan"):
        compared(tiny.model("llama"), q)


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped", "head"])
def test_a_damaged_reference_is_noticed_and_only_that_part_made_anew(setting, engine_of, damage):
    p, q = tiny.model("llama"), nudged(tiny.model("llama"))
    setting.score_reference(reference := engine_of(p))
    files = sorted(setting.out.rglob("*.states"))
    file = next(setting.out.rglob("head")) if damage == "head" else files[3]
    content = bytearray((files[4] if damage == "swapped" else file).read_bytes())
    if damage in ("flipped", "head"):
        content[1000] ^= 1
    file.write_bytes(content[:2] if damage == "cut" else content)

    if damage != "cut":  # which shows in a listing
        with pytest.raises(BadScores, match="missing or damaged"):
            setting.score_candidate(engine_of(q))
    assert len(setting.reference.left(setting.store, setting.plan)) == 1
    setting.score_reference(reference)
    row = setting.score_candidate(engine_of(q))["row"]
    check_means(row, two_models.token_rows(p, q, TEXTS, TOKENIZER))


def test_a_rescoring_discards_the_reference_once(setting, engine_of):
    engine, every = engine_of(tiny.model("llama")), set(setting.plan.shards)
    for occasion, left in ("first", every), ("first", set()), ("second", every):
        setting.score_reference(engine)
        setting.reference.start_afresh(setting.store, occasion)
        assert setting.reference.left(setting.store, setting.plan) == left
