"""Baselines, sweeps and overlaps."""

import gzip
import itertools
import json
import lzma
import math
import random
import shutil
from collections import Counter

import polars as pl
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.corpus import pieces, shards
from ray_eval.steps import workloads
from tests.support.corpora import letters, write_jsonl
from tests.support.faults import Script


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.setattr(workloads, "load_engine", script := Script(tmp_path / "script", seconds=0))
    return script


def test_baselines_are_added_to_a_stored_result_and_outlast_the_caches(job, script, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_TOKENS", 500)
    texts = ["abcb" * 300, letters(3000), "naïve café " * 40]
    write_jsonl(job["corpora"][0], texts)
    (result,) = ray_eval.run(job).to_dicts()
    assert ray_eval.open(job["out"]).baselines.collect().is_empty()
    ray_eval.run(job | {"baselines": True})
    assert len(script.events("load")) == 1

    whole = "".join(texts).encode()
    pairs = Counter(
        p for text in texts for p in zip(["BOS", *text.encode()], text.encode(), strict=False)
    )
    before = Counter(first for first, _ in pairs.elements())
    bits = {
        "uniform": len(whole) * math.log2(258),
        "unigram": sum(n * math.log2(len(whole) / n) for n in Counter(whole).values()),
        "bigram": sum(n * math.log2(before[first] / n) for (first, _), n in pairs.items()),
        "perfect": 0,
        "gzip": 8 * len(gzip.compress(whole)),
        "xz": 8 * len(lzma.compress(whole, preset=9)),
        "zstd": 8 * len(pa.Codec("zstd", 19).compress(whole)),
    }
    found = {r["baseline"]: r for r in ray_eval.open(job["out"]).baselines.collect().to_dicts()}
    for name, expected in bits.items():
        assert found[name]["bpb"] == pytest.approx(expected / len(whole))
        assert found[name]["ppl"] == pytest.approx(2 ** (expected / len(whole)))
    weights = (job["models"][0] / "model.safetensors").stat().st_size
    assert result["description_bytes"] == math.ceil(result["nll"] / math.log(256)) + weights

    def tables():
        return {f: f.read_bytes() for f in job["out"].rglob("*.parquet") if "cache" not in f.parts}

    kept, cleaned = tables(), CliRunner().invoke(app, ["clean", "--out", str(job["out"])])
    assert "KB of tokenized corpora" in cleaned.stdout
    assert not [file for file in (job["out"] / "cache").rglob("*") if file.is_file()]
    assert tables() == kept


def test_a_sweep_tokenizes_once_and_loads_once(job, script):
    protocols = [{"context": [32, 8], "stride": [4, 16]}, {"name": "chunked", "context": [8, 16]}]
    results = ray_eval.run(job | {"protocols": protocols, "workers": 1})
    cuts = [(8, 4), (32, 4), (32, 16), (8, None), (16, None)]
    assert results.select("context", "stride").rows() == cuts
    assert len(script.events("load")) == len(list((job["out"] / "cache/tokenized").iterdir())) == 1


def test_planted_copies_are_found_and_results_come_without_them(job, script, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)
    draw = random.Random(0)

    def words(count):
        return ["".join(draw.choices("abcdefgßé", k=5)) for _ in range(count)]

    names = ["whole", "half", "shouted", "by-line", "edge", *(f"clean-{n}" for n in range(8))]
    test = {name: words(100) for name in names}
    chinese = "".join(chr(0x4E00 + draw.randrange(3000)) for _ in range(60))
    texts = {name: " ".join(some) for name, some in test.items()}
    texts |= {"twin": texts["clean-0"].upper(), "short": "too few words", "chinese": chinese}
    write_jsonl(job["corpora"][0], [{"id": name, "text": text} for name, text in texts.items()])
    planted = [
        texts["whole"],
        " ".join(words(20) + test["half"][30:80] + words(20)),
        " ,\u00a0\n\t".join(test["shouted"]).upper(),
        " ".join(test["edge"][:13] + words(1) + test["edge"][50:62]),
        "前言" + "\n".join([chinese[:7], chinese[7:30]]),
    ]
    records = write_jsonl(
        tmp_path / "train.jsonl", [t for one in planted for t in (one, " ".join(words(400)))]
    )
    (plain := tmp_path / "train.txt.gz").write_bytes(
        gzip.compress("\r\n".join(test["by-line"]).encode())
    )

    (result,) = ray_eval.run(
        job | {"corpora": {"source": job["corpora"][0], "min_chars": 20}}
    ).to_dicts()
    line = [
        "overlap",
        "--corpus",
        job["corpora"][0],
        "--train",
        records,
        plain,
        "--out",
        job["out"],
    ]
    rows = json.loads(CliRunner().invoke(app, [*map(str, line), "--json"]).stdout)
    shares = {"whole": 1, "half": 0.5, "shouted": 1, "by-line": 1, "edge": 0.13, "chinese": 0.5}
    expected = dict.fromkeys(texts, 0) | shares | {"short": None}
    assert {row["document_id"]: row["share"] for row in rows} == expected
    flagged = [row["document_id"] for row in rows if row["is_flagged"]]
    assert flagged == ["whole", "half", "shouted", "by-line", "twin", "chinese"]
    assert [row["duplicate_of"] for row in rows if row["duplicate_of"]] == ["clean-0"]

    opened = ray_eval.open(job["out"])
    clean = opened.documents.filter(~pl.col("document_id").is_in(flagged)).collect()
    (row,) = opened.without_overlaps.collect().to_dicts()
    assert (row["ppl"], row["documents"], row["clean_documents"]) == (result["ppl"], 15, 9)
    assert row["clean_ppl"] == pytest.approx(math.exp(clean["nll"].sum() / clean["tokens"].sum()))
    printed = CliRunner().invoke(app, list(map(str, line))).stdout
    assert "6 of 16 documents flagged" in printed
    assert f"{row['clean_bpb']:.4f}" in printed
    assert len(script.events("load")) == 1


def test_wikitexts_test_articles_are_not_in_its_validation_articles(
    job, reference_corpora, tmp_path
):
    test, valid = (reference_corpora / f"wikitext2-{n}-articles.jsonl" for n in ("test", "valid"))
    found = ray_eval.overlap(test, valid, out=job["out"])
    assert (len(found), found["is_flagged"].sum()) == (60, 0)
    copy = shutil.copy(test, tmp_path)
    assert ray_eval.overlap(test, copy, out=job["out"])["share"].to_list() == [1] * 60
    with pytest.raises(ray_eval.InputError, match="part of the test set"):
        ray_eval.overlap(copy, tmp_path / "wikitext*", out=job["out"])


def test_chats_and_prompts_are_searched_whole_and_judged_by_what_is_scored(tmp_path):
    def overlap(test, train):
        files = write_jsonl(tmp_path / "test.jsonl", test), write_jsonl(tmp_path / "t.jsonl", train)
        rows = ray_eval.overlap(*files, out=tmp_path / "out", ngram=4)
        return rows.select("words", "share", "duplicate_of").rows()

    def chat(*turns):
        roles = itertools.cycle(["user", "assistant"])
        return {"messages": [{"role": next(roles), "content": turn} for turn in turns]}

    leaked = chat("a b c", "d e", "f g", "h")
    assert overlap([leaked, chat("a b c d", "x y")], [leaked]) == [(3, 1, None), (2, 0, None)]
    asked = [{"prompt": prompt, "completion": "yes"} for prompt in ("a b c", "d e f", "A b c")]
    assert overlap(asked, ["d e f yes"]) == [(1, 0, None), (1, 1, None), (1, 0, "0")]


def test_training_text_is_read_by_its_own_flags(tmp_path):
    (tmp_path / "test.txt").write_text(text := "café olé " * 9, "cp1252")
    for encoding in "utf-8", "utf-16":
        (tmp_path / f"{encoding}.txt").write_text(text, encoding)

    def overlap(train, *flags):
        line = ["--corpus", tmp_path / "test.txt", "--encoding", "cp1252", "--out", tmp_path / "o"]
        line += ["--train", tmp_path / train, *flags]
        return " ".join(CliRunner().invoke(app, ["overlap", *map(str, line)]).output.split())

    assert "1 of 1 documents flagged" in overlap("utf-8.txt")
    assert "--train-encoding" in overlap("utf-16.txt")
    told = overlap("utf-16.txt", "--train-encoding", "utf-16")
    assert ("1 of 1 documents flagged" in told, "An earlier check against" in told) == (True, True)


def test_training_text_has_the_fields_that_are_named_for_the_test_set(tmp_path):
    records = [{"text": "a b c", "summary": "d e f"}]
    test, train = (write_jsonl(tmp_path / f"{name}.jsonl", records) for name in ("test", "train"))
    (plain := tmp_path / "more.txt").write_text("x y z")
    line = ["--corpus", test, "--prompt-field", "text", "--completion-field", "summary", "--json"]
    line += ["--train", train, plain, "--ngram", 2, "--out", tmp_path / "out"]
    (row,) = json.loads(CliRunner().invoke(app, ["overlap", *map(str, line)]).stdout)
    assert row["share"] == 1
