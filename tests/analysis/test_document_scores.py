"""The view `document_scores`, on a model that spends eight bits on every byte."""

import gzip
import re
import shutil

import polars as pl
import pytest
import torch
from torch import nn

import ray_eval
from ray_eval.analysis.query import query
from ray_eval.corpus import pieces, tokens
from ray_eval.store import origins
from ray_eval.store.forgetting import forget
from ray_eval.store.opening import open_store
from tests.conftest import REPOSITORY
from tests.support import runs, tiny, token_files
from tests.support.corpora import letters, write_files, write_jsonl
from tests.support.engines import uniform
from tests.support.stored import add_result

TOKENIZER = tiny.byte_tokenizer("eos")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return runs.without_weights(tmp_path_factory.mktemp("model"), TOKENIZER)


@pytest.fixture
def run(model, tmp_path):
    """Runs a job, and returns the view. `run.engine.seen` has the windows that were scored."""

    def run(source, protocol=(), **keys):
        job = runs.job_in(tmp_path, []) | {
            "models": {"source": model, "name": "m"},
            "corpora": {"source": source, "name": "c", **keys},
            "keep_tokens": False,
            "out": run.out,
        }
        job["protocols"] |= dict(protocol)
        with runs.using(run.engine, shard_tokens=10**5):
            ray_eval.run(job)
        return ray_eval.open(run.out).document_scores.collect()

    run.engine, run.out = uniform(), tmp_path / "ray-eval-out"
    return run


def places(view, *more):
    return view.select(pl.col("file").str.split("/").list.last(), "row", *more).rows()


def test_each_record_of_each_format_has_its_file_its_row_and_a_score_or_a_reason(
    run, tmp_path, monkeypatch
):
    # Files are cut into pieces, pieces into parts, and the table into files.
    monkeypatch.setattr(pieces, "PIECE_BYTES", 40)
    monkeypatch.setattr(tokens, "PART_CHARS", 50)
    monkeypatch.setattr(origins, "_RECORDS_PER_FILE", 4)
    lines = [
        *['{"id": 9, "text": "abc"}', "", "{not json", '{"id": 8, "text": ""}', "  "],
        *['{"id": 7, "text": 5}', '{"id": 66, "text": "out"}', '{"id": 5, "text": "a"}'],
        '{"text": "no id"}',
    ]
    contents = {
        "a.jsonl": "\n".join(lines).encode(),
        "b.jsonl": b"\n",
        "c.csv": b'id,text\n10,"two\nlines"\n\n11,too,many\n12,last\n',
        "d.json.gz": gzip.compress(b'[{"id": 20, "text": null}, {"id": 21, "text": "abc"}]'),
    }
    folder = write_files(tmp_path / "corpus", contents)
    table = pl.DataFrame({"id": [30, 31, 32], "text": ["abcd", None, "abcde"]})
    table.write_parquet(folder / "e.parquet", row_group_size=1)
    table.with_columns(pl.col("id") + 10).write_ipc(folder / "f.arrow")

    view = run(folder, skip_broken=True, exclude_ids=[66], min_chars=2)
    assert places(view, "document_id", "skipped", "bytes") == [
        ("a.jsonl", 0, "9", None, 3),
        ("a.jsonl", 1, None, "broken", None),
        ("a.jsonl", 2, "8", "empty", None),
        ("a.jsonl", 3, "7", "broken", None),
        ("a.jsonl", 4, "66", "excluded", None),
        ("a.jsonl", 5, "5", "too short", None),
        ("a.jsonl", 6, None, None, 5),
        ("c.csv", 0, "10", None, 9),
        ("c.csv", 1, None, "broken", None),
        ("c.csv", 2, "12", None, 4),
        ("d.json.gz", 0, "20", "empty", None),
        ("d.json.gz", 1, "21", None, 3),
        ("e.parquet", 0, "30", None, 4),
        ("e.parquet", 1, "31", "empty", None),
        ("e.parquet", 2, "32", None, 5),
        ("f.arrow", 0, "40", None, 4),
        ("f.arrow", 1, "41", "empty", None),
        ("f.arrow", 2, "42", None, 5),
    ]
    assert view["bpb"].drop_nulls().to_list() == pytest.approx([8] * 9)
    assert view["ppl"].drop_nulls().to_list() == pytest.approx([256] * 9)
    sql = "SELECT file, row FROM document_scores WHERE model = 'm' AND skipped = 'excluded'"
    assert query(sql, open_store(str(run.out))).rows() == [(str(folder / "a.jsonl"), 4)]
    opened = ray_eval.open(run.out).document_scores
    assert opened.filter(model="other").collect().is_empty()
    assert opened.head(3).filter(skipped="broken").collect()["row"].to_list() == [1]


def test_plain_text_counts_its_documents(run, tmp_path):
    folder = write_files(tmp_path / "texts", {"a.txt": b"a\nb\n\n\nc\n", "b.txt": b"\nd\n"})
    view = run(folder, document_per="paragraph")
    assert places(view, "bytes") == [("a.txt", 0, 3), ("a.txt", 1, 1), ("b.txt", 0, 1)]


@pytest.mark.long
def test_the_documents_of_a_packed_row_share_it(run, tmp_path):
    packed = {"input_ids": [97, 98, 99, 100, 101], "position_ids": [0, 1, 0, 1, 2]}
    plain = {"input_ids": [97], "position_ids": [0]}
    view = run(write_jsonl(tmp_path / "ids.jsonl", [packed, plain]))
    assert view.select("row", "bytes").rows() == [(0, 2), (0, 3), (1, 1)]
    token_files.numpy(tmp_path / "ids.npy", [97, 256, 98, 99, 256])
    view = run(tmp_path / "ids.npy", name="bare").filter(corpus="bare")
    assert places(view, "bytes") == [("ids.npy", 0, 1), ("ids.npy", 1, 2)]


def test_it_follows_a_corpus_that_grows_and_moves_and_nothing_is_scored_twice(run, tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    write_jsonl(folder / "b.jsonl", ["one", "three"])
    run(folder)
    write_jsonl(folder / "a.jsonl", ["", "sixsix"])
    write_jsonl(folder / "b.jsonl", ["four", "one", "three"])
    rows = [(0, None), (1, 6), (0, 4), (1, 3), (2, 5)]
    assert run(folder).select("row", "bytes").rows() == rows

    moved = folder.rename(tmp_path / "moved")
    (moved / "b.jsonl").rename(moved / "z.jsonl")
    shutil.rmtree(run.out / "cache")
    view = run(moved)
    assert view.select("row", "bytes").rows() == rows
    assert view["file"].to_list() == [str(moved / f"{name}.jsonl") for name in "aazzz"]
    shutil.rmtree(run.out / "records")
    assert run(moved).equals(view)
    assert len(run.engine.seen) == 4

    forget(open_store(str(run.out)), "m", dry_run=False)
    assert not [*run.out.glob("records/*/*"), *run.out.glob("corpus_files/*/*")]


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"sample": 5}, "unselected"),
        pytest.param({"precision": 0.2}, "unselected", marks=pytest.mark.long),
        ({"protocol": {"max_windows": 5}}, "left out"),
    ],
)
def test_records_that_were_not_drawn_or_not_reached_say_so(run, tmp_path, keys, why):
    texts = [letters(2 + number % 13, number) for number in range(3000)]
    view = run(write_jsonl(tmp_path / "many.jsonl", texts), **keys)
    assert view["row"].to_list() == list(range(len(texts)))
    scored = view.filter(pl.col("skipped").is_null())
    assert set(view["skipped"]) == {None, why}
    assert len(scored) == ray_eval.open(run.out).results.collect()["documents"][0]
    assert scored["bytes"].to_list() == [len(texts[row]) for row in scored["row"]]


def test_joined_records_and_earlier_results_have_no_place(run, tmp_path):
    view = run(write_jsonl(tmp_path / "a.jsonl", ["ab", "cd"]), {"name": "hf"})
    assert view.select("file", "row", "skipped").rows() == [(None, None, None)]
    add_result(tmp_path / "earlier", "m", [1.0, 2.0])
    view = ray_eval.open(tmp_path / "earlier").document_scores.collect()
    assert view.select("file", "row", "document_id", "nll").rows() == [
        (None, None, "0", 100),
        (None, None, "1", 200),
    ]


def test_an_evaluators_results_have_their_rows(tmp_path):
    corpus = write_jsonl(tmp_path / "val.jsonl", ["", "abc"])
    model = nn.Embedding.from_pretrained(torch.zeros(257, 257))
    ray_eval.Evaluator(corpus, TOKENIZER, out=tmp_path / "out")(model, step=0)
    view = ray_eval.open(tmp_path / "out").document_scores.collect()
    assert places(view, "skipped") == [("val.jsonl", 0, "empty"), ("val.jsonl", 1, None)]


def test_the_manuals_join_on_integer_ids(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    big = 2**53 + 1  # which a float would round
    rows = pl.DataFrame({"id": [big, 10, 9, 2], "text": ["aa", "", "zz", "aaa"]})
    rows.write_parquet("crawl.parquet")
    job = runs.job_in(tmp_path, []) | {"corpora": "crawl.parquet", "out": "ray-eval-out"}
    engine = uniform()
    engine.loss = lambda ids: (ids[1:] == ord("z")) + 0.1
    with runs.using(engine):
        ray_eval.run(job | {"models": {"source": model, "name": "distilbert/distilgpt2"}})

    section = (REPOSITORY / "docs/querying.md").read_text().partition("## Filtering a corpus")[2]
    names = {}
    exec(re.search("```python\n(.*?)```", section, re.S)[1], names)
    assert names["joined"].select("id", "skipped").rows() == [
        (big, None),
        (10, "empty"),
        (9, None),
        (2, None),
    ]
    assert pl.read_parquet("kept.parquet").select("id", "text").rows() == [(big, "aa"), (2, "aaa")]
    sql = re.search('ray-eval query "(.*?)"', section, re.S)[1]
    counts = query(sql, open_store("ray-eval-out")).to_dicts()
    assert counts == [{"skipped": "empty", "records": 1}]


@pytest.mark.parametrize("others", [{}, {"source": ["w", None, "w", None, "w"]}])
def test_a_csv_file_has_the_rows_that_polars_reads(run, tmp_path, others):
    texts = ["aa", None, "cccc", None, "eeeeee"]
    pl.DataFrame({"text": texts} | others).write_csv(tmp_path / "e.csv")
    assert pl.read_csv(tmp_path / "e.csv")["text"].to_list() == texts
    assert run(tmp_path / "e.csv").select("row", "bytes").rows() == [(0, 2), (2, 4), (4, 6)]


def test_a_file_that_moves_and_then_changes_has_its_old_scores_marked(run, tmp_path):
    def current(folder, texts):
        (tmp_path / folder).mkdir(exist_ok=True)
        view = run(write_jsonl(tmp_path / folder / "val.jsonl", texts))
        return view.filter(is_earlier_text=False).select("row", "bytes").rows()

    assert current("here", ["a", "bb"]) == current("there", ["a", "bb"]) == [(0, 1), (1, 2)]
    assert current("there", ["ccc", "a", "bb"]) == [(0, 3), (1, 1), (2, 2)]
    assert current("there", ["a", "bb"]) == [(0, 1), (1, 2)]
