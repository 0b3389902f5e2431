"""No document is scored twice, and the result is that of a fresh run."""

import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.corpus import tokens
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.spec.job_file import make_job
from ray_eval.steps import reduce, rounds
from ray_eval.store import corpora
from tests.support import reference, runs, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import Formula, scrambled_loss
from tests.support.sampled import Bench

TABLES = "results", "domains", "documents", "spans", "positions", "histogram"
OF_THE_RUN = "created_at", "listed_at", "worker_seconds", "^.*source$", "tokenizer"
OLD = [{"text": letters(5 + 7 * n, 1) + "é", "kind": "ab"[n % 2]} for n in range(20)]
OLD += [{"text": letters(5000), "kind": "a"}, {"text": "", "kind": "a"}, OLD[3]]
NEW = [{"text": letters(30 + n, 2), "kind": "c"} for n in range(4)]


def size(records):
    return sum(len(record["text"].encode()) for record in records)


def scrambled(bench, **keys):
    return bench.run(engine=Formula(scrambled_loss), **keys)


def check_as_fresh(bench, row, tables=TABLES, **keys):
    fresh = Bench(bench.folder / "fresh", bench.records)
    assert scrambled(fresh, **keys)["evaluation_id"] == row["evaluation_id"]
    for name in tables:
        both = [one.table(name, row).drop(OF_THE_RUN, strict=False) for one in (bench, fresh)]
        assert len(both[0])
        assert_frame_equal(*both, rel_tol=1e-9)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, OLD)


@pytest.fixture
def in_many_files(monkeypatch):
    monkeypatch.setattr(tokens, "PART_CHARS", 600)
    monkeypatch.setattr(corpora, "PARTS_PER_TASK", 2)
    monkeypatch.setattr(reduce, "TOKENS_PER_READ", 2500)
    for name in "TOKENS_PER_READ", "_SUMMED_TOKENS_PER_READ", "_ROWS_TOKENS":
        monkeypatch.setattr(rounds, name, 700)


@pytest.mark.usefixtures("in_many_files")
@pytest.mark.parametrize("keeps_tokens", [False, True])
@pytest.mark.parametrize(
    ("records", "added"),
    [
        (NEW[:2] + OLD + NEW[2:], NEW),
        (OLD[5:], []),
        ([record | {"kind": "z", "id": f"n{n}"} for n, record in enumerate(OLD[::-1])], []),
    ],
    ids=["grown", "shrunk", "reordered and relabelled"],
)
def test_a_changed_corpus(bench, records, added, keeps_tokens):
    job = {"keep_tokens": keeps_tokens}
    scrambled(bench, job=job)
    bench.records = records
    assert dry_run(make_job(bench.job(job=job)))[0]["tokens_to_score"] == size(added)
    row, run = scrambled(bench, job=job), bench.last_run()
    assert bench.scored == run["tokens"] == size(added)
    assert run["tokens_reused"] == size(records) - size(added)
    check_as_fresh(bench, row, TABLES + ("tokens",) * keeps_tokens, job=job)


@pytest.mark.parametrize("protocol", ["chunked", "single-pass", "lm-eval"])
def test_other_protocols_and_no_prefix(bench, protocol):
    keys = {"job": {"protocols": {"name": protocol, "context": 16}}, "tokenizer": "none"}
    before = scrambled(bench, **keys)
    bench.records = OLD + NEW
    row = scrambled(bench, **keys)
    assert bench.scored == row["tokens"] - before["tokens"] < size(NEW)
    check_as_fresh(bench, row, **keys)


def test_a_completion_is_not_reused_under_another_prompt(bench):
    keys = {"prompt_field": "ask", "completion_field": "text"}
    bench.records = [record | {"ask": "abc"} for record in OLD[:9]]
    scrambled(bench, **keys)
    bench.records[0]["ask"] = "abd"
    row = scrambled(bench, **keys)
    assert bench.scored == size(OLD[:1])
    check_as_fresh(bench, row, **keys)


def test_a_larger_sample_and_then_the_whole(bench):
    bench.records, scored = OLD[:20], 0
    for keys in {"sample": 5}, {"sample": 12}, {}:
        row = scrambled(bench, **keys)
        assert bench.scored == row["tokens"] - scored
        scored = row["tokens"]
    check_as_fresh(bench, row)


def test_another_model_or_context_or_a_rescoring_reuses_nothing(bench):
    scrambled(bench)
    bench.records = OLD + NEW
    for keys in (
        {"name": "n", "scale": 2},
        {"job": {"protocols": {"context": 8}}},
        {"rescore": True},
    ):
        scrambled(bench, **keys)
        assert bench.scored == size(OLD + NEW)


def test_what_was_rescored_is_what_is_reused(bench):
    bench.run(engine=Formula(lambda ids: 2 * scrambled_loss(ids)))
    scrambled(bench, rescore=True)
    assert len(list(bench.out.glob("sums/*/*"))) == 1
    bench.records = OLD + NEW
    check_as_fresh(bench, scrambled(bench))


def test_a_protocol_that_joins_documents_says_that_it_cannot(bench, capsys):
    job = {"protocols": {"name": "packed", "context": 16}}
    scrambled(bench, job=job)
    assert "reused" not in capsys.readouterr().err
    bench.records = OLD + NEW
    assert scrambled(bench, job=job)["tokens"] == bench.scored
    assert "no stored document is reused: packed joins documents" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["000000.parquet", "index.parquet"])
def test_damaged_sums_are_scored_again(bench, file):
    scrambled(bench)
    (path,) = bench.out.glob(f"sums/*/*/{file}")
    path.write_bytes(path.read_bytes()[:-40])
    bench.records = OLD + NEW
    check_as_fresh(bench, scrambled(bench))


@pytest.mark.parametrize("is_round", [False, True])
def test_an_interrupted_job_keeps_its_shards_whatever_is_stored_meanwhile(bench, is_round):
    def stopping(ids):
        if len(engine.seen) > 400:
            raise KeyboardInterrupt
        return scrambled_loss(ids)

    long = [{"text": letters(1500, seed), "kind": "a"} for seed in range(4)]
    if is_round:
        scrambled(bench)
    bench.records = [*long, *OLD]
    with pytest.raises(KeyboardInterrupt):
        bench.run(engine=(engine := Formula(stopping)))
    committed = bench.last_run()["tokens"]
    bench.records = long[-1:]
    scrambled(bench)
    bench.records = [*long, *OLD]
    row = scrambled(bench)
    assert 0 < committed <= size(long if is_round else bench.records) - bench.scored
    check_as_fresh(bench, row)


def test_results_on_earlier_text_are_marked_everywhere(bench, tmp_path):
    def earlier(view):
        rows = bench.table(view)
        return sorted(rows.filter("is_earlier_text")["model"]), len(rows)

    for name, scale in ("a", 1), ("b", 2):
        bench.run(name, scale)
    ray_eval.overlap(tmp_path / "c.jsonl", write_jsonl(tmp_path / "t.jsonl", ["x"]), out=bench.out)
    bench.records = OLD + NEW
    bench.run("a")
    assert earlier("latest") == earlier("leaderboard") == (["b"], 2)
    assert earlier("history") == (["a", "b"], 3)
    assert earlier("without_overlaps") == (["a", "b"], 2)
    assert "earlier text" in ray_eval.compare("a", "b", bench.out)["notes"][0][0]
    for command in "report", "show":
        shown = CliRunner().invoke(app, [command, "--out", str(bench.out)]).stdout
    assert "b (earlier text)" in shown
    assert "stride 8 · earlier text" in (bench.out / "report.html").read_text()
    bench.records = OLD
    bench.run("b", 2)
    assert earlier("latest") == (["a"], 2)


def test_a_real_model_against_a_plain_loop(tmp_path, llama):
    texts = [letters(20 + 9 * n) for n in range(9)]
    for some in texts[:7], texts[::-1]:
        job = runs.job_in(tmp_path, some, context=tiny.LIMIT) | {"models": llama}
        row = ray_eval.run(job).row(0, named=True)
    expected = sum(reference.evaluate(llama, "sliding", texts, tiny.LIMIT))
    assert row["nll"] == pytest.approx(expected, rel=1e-6)
    scored = ray_eval.open(job["out"]).runs.sort("started_at").collect()["tokens"]
    assert scored[-1] == sum(map(len, texts[7:]))
