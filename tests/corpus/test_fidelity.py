"""Text that a tokenizer loses is never paid for."""

import json
import math

import polars as pl
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.models.tokenizers import load_tokenizer
from tests.support import flawed, runs, tiny
from tests.support.engines import uniform

TEXTS = [f"{n}." + "河水一夜之间涨了起来" * 2 for n in range(8)]
BY_TEXT = "bpb", "bpb_low", "bpb_high", "bpc", "word_ppl", "macro_bpb", "compressed_bytes"


def without_lead_byte():
    return flawed.byte_level(sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {"Ã"}))


def without_boundaries():
    backend = Tokenizer(models.BPE({"<s>": 0, "a": 1, "b": 2}, []))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return flawed.wrapped(backend)


def deleting():
    return flawed.byte_level(normalizer=normalizers.Replace(Regex("[0-9]"), ""))


@pytest.mark.parametrize(
    ("tokenizer", "text", "lost", "changed"),
    [
        (flawed.byte_level, "né 語 <s>\0", 0, 0),
        (tiny.byte_fallback_tokenizer, "the  cat 語\n", 0, 0),
        (flawed.dropping, "a語b é", 5, 0),
        (flawed.dropping, "語", 3, 0),
        (without_lead_byte, "café", 1, 0),
        (flawed.with_unknown, "a語語 b", 6, 0),
        (flawed.with_unknown, "a <unk> b", 0, 0),
        (flawed.composing, "e\u0301 \u1112\u1161", 0, 1 + 2 + 3 + 3),
        (deleting, "a12b", 2, 2),
        (without_boundaries, "ab ba a", 2, 0),
        ("google-bert/bert-base-uncased", "The cat\n\nsat 😀", 6, 3),
    ],
)
def test_lost_and_changed_bytes_by_hand(tokenizer, text, lost, changed):
    is_named = isinstance(tokenizer, str)
    ours = load_tokenizer(tokenizer, None, False) if is_named else runs.converted(tokenizer())
    found = ours.encode([text], parse_special_tokens=True).fidelity
    assert found == (len(text.encode()), lost, changed)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_real_byte_level_tokenizers_lose_nothing(reference_corpora, name):
    lines = (reference_corpora / "udhr-13-scripts.jsonl").read_bytes().splitlines()
    texts = [json.loads(line)["text"] for line in lines] + ["a" + " " * 40 + "b<|endoftext|>"]
    for parse in True, False:
        found = load_tokenizer(name, None, False).encode(texts, parse_special_tokens=parse).fidelity
        assert found.lost == 0


def test_lossy_models_have_no_measure_by_the_text_and_no_rank(tmp_path, capsys):
    kinds = {"bytes": flawed.byte_level, "unk": flawed.with_unknown, "drops": flawed.dropping}
    fleet = [
        {"name": name, "source": runs.without_weights(tmp_path / name, kind(), vocab_size=257)}
        for name, kind in kinds.items()
    ]
    job = runs.job_in(tmp_path, TEXTS) | {"models": fleet, "baselines": True}
    with runs.using(uniform(257)):
        whole, *lossy = ray_eval.run(job).to_dicts()
        theirs = ray_eval.run(job | {"protocols": {"name": "lm-eval", "context": [8, 16]}})
        ray_eval.run(job | {"protocols": {"context": 8}})
    assert (whole["bpb"], whole["bytes_lost"]) == (pytest.approx(math.log2(257)), 0)
    for row in lossy:
        assert (row["bytes_lost"], row["ppl"]) == (8 * 60, pytest.approx(257))
        assert [row[name] for name in BY_TEXT] == [None] * len(BY_TEXT)
    assert theirs["bpb"].null_count() == 0
    told = capsys.readouterr().err
    assert "drops: its tokenizer drops or does not know 480 bytes" in told
    assert ("are left out" in told, "flatter it" in told) == (True, True)

    opened = ray_eval.open(job["out"])
    board = opened.leaderboard.filter(protocol="sliding", context=16).collect()
    assert board["model", "rank", "is_tied"].rows() == [
        ("bytes", 1, False),
        ("drops", None, False),
        ("unk", None, False),
    ]
    own = pl.col("evaluation_id") == lossy[0]["evaluation_id"]
    assert opened.domains.filter(own).collect()["bpb"].to_list() == [None]
    with pytest.raises(ray_eval.InputError, match="tokenizer of unk loses text"):
        ray_eval.compare(whole["evaluation_id"], lossy[0]["evaluation_id"], job["out"])
    for words in ["show", "unk"], ["report"]:
        ended = CliRunner().invoke(app, [*words, "--out", str(job["out"])], catch_exceptions=False)
        assert ended.exit_code == 0
    assert "does not know 480 bytes" in (job["out"] / "report.html").read_text()


@pytest.mark.parametrize(("kept", "has_figure"), [(1997, False), (1998, True)])
def test_a_thousandth_of_the_text_may_be_lost(tmp_path, kept, has_figure):
    result = runs.evaluate(tmp_path, ["a" * kept + "é"], flawed.dropping(), uniform())["result"]
    assert (result["bytes_lost"], result["bpb"] is not None) == (2, has_figure)


def test_dropout_is_turned_off():
    left_on, off = (runs.converted(flawed.with_dropout(share)) for share in (0.5, None))
    assert left_on.encode(["ab" * 100], parse_special_tokens=False).lengths.tolist() == [100]
    assert left_on.fingerprint == off.fingerprint
