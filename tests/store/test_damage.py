"""Stored work is never lost to a fault, and damage is never read as a value."""

import contextlib
import itertools
import shutil
import subprocess

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.core import files
from ray_eval.core.files import Location
from ray_eval.store import checksums, layout
from ray_eval.store.opening import open_store
from tests.support import runs, tiny
from tests.support.corpora import letters
from tests.support.engines import uniform


@pytest.fixture
def job(tmp_path):
    model = runs.without_weights(tmp_path / "m", tiny.byte_tokenizer("eos"))
    return runs.job_in(tmp_path, [letters(40 + n) for n in range(9)]) | {"models": model}


def run(job, size=256, **how):
    with runs.using(engine := uniform(size), shard_tokens=300):
        return ray_eval.run(job, **how), len(engine.seen)


def command(job, *words):
    return CliRunner().invoke(app, [*words, "--out", str(job["out"])], catch_exceptions=False)


def test_a_rescoring_that_is_cut_off_at_any_write_leaves_one_result_whole(job, tmp_path):
    def check_whole(out):
        (nll,) = pl.read_parquet(out / "results/**/*.parquet")["nll"]
        for table in "documents", "spans", "domains", "tokens":
            assert pl.read_parquet(out / table / "**/*.parquet")["nll"].sum() == pytest.approx(nll)
        return nll

    def cutting(operation):
        def counted(location, *arguments):
            if str(location).startswith(str(out)) and next(calls) >= cut_at:
                raise KeyboardInterrupt
            return operation(location, *arguments)

        return counted

    old, seen = run(job)[0]["nll"][0], set()
    for cut_at in itertools.count(4):
        out, calls = shutil.copytree(job["out"], tmp_path / str(cut_at)), itertools.count()
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in "write", "delete":
                patch.setattr(Location, name, cutting(getattr(Location, name)))
            run(job | {"out": out}, 16, rescore=True)
            break
        is_listed = bool(list(out.glob("results/*/*.parquet")))
        if is_listed:
            check_whole(out)
        ray_eval.open(out)
        seen.add((is_listed, round(check_whole(out) / old, 6)))
    assert seen == {(True, 1), (False, 0.5), (True, 0.5)}


def test_no_flipped_bit_of_a_file_goes_unnoticed(job):
    run(job)
    store, file = open_store(str(job["out"])), next(job["out"].glob("documents/*/*"))
    content, whole = file.read_bytes(), pl.read_parquet(file)
    for place in range(len(content)):
        flipped = content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :]
        if checksums.is_intact(flipped):  # only where the checksum's own name is hit
            file.write_bytes(flipped)
            table = store.read_parquet(layout.table_file("documents", file.parent.name))
            assert table is None or pl.DataFrame(table).equals(whole)


@pytest.mark.parametrize("table", ["results", "documents"])
@pytest.mark.parametrize("damage", ["flipped", "halved"])
def test_a_damaged_table_is_named_by_whoever_reads_it(job, table, damage):
    run(job)
    content = bytearray((file := next(job["out"].glob(f"{table}/*/*"))).read_bytes())
    content[len(content) // 8] ^= 1
    file.write_bytes(content if damage == "flipped" else content[: len(content) // 2])
    name = str(job["models"])
    for words in ("query", f"SELECT * FROM {table}"), ("compare", name, name):
        ended = command(job, *words)
        assert (ended.exit_code, f"{file} is" in ended.stderr) == (1, True)
    with pytest.raises(Exception, match=f"{file} is damaged"):
        getattr(ray_eval.open(job["out"]), table).collect()


def test_a_halved_result_is_scored_again(job):
    first, _ = run(job)
    file = next(job["out"].glob("results/*/*"))
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.warns(UserWarning, match="is damaged, and is left out"):
        assert ray_eval.open(job["out"]).leaderboard.collect().is_empty()
    assert run(job)[0]["nll"].equals(first["nll"])
    assert command(job, "show").exit_code == 0


@pytest.mark.parametrize("table", ["documents", "tokens"])
def test_a_deleted_table_is_noticed_and_made_again(job, table):
    (key,) = run(job)[0]["evaluation_id"]
    whole = getattr(ray_eval.open(job["out"]), table).collect()
    shutil.rmtree(job["out"] / table / key)
    if table == "documents":
        with pytest.warns(UserWarning, match=f"lacks the rows of 1 result.*{key}"):
            ray_eval.open(job["out"]).documents.collect()
    run(job)
    assert getattr(ray_eval.open(job["out"]), table).collect().equals(whole)


@pytest.mark.parametrize(
    "spoil",
    [lambda text: text[:100], lambda text: text.replace('"records": 9', '"records": 8')],
)
def test_a_damaged_description_of_a_corpus_is_made_again(job, spoil):
    run(job)
    whole = (file := next(job["out"].rglob("corpus.json"))).read_text()
    file.write_text(spoil(whole))
    run(job | {"protocols": {"context": 8}})
    assert file.read_text() == whole


def test_running_out_of_memory_while_reading_deletes_no_shard(job, monkeypatch):
    def short_of_memory(file, *arguments, **keywords):
        if "tallies" in file.schema_arrow.names:
            raise pa.ArrowMemoryError("malloc of size 64 failed")
        return read(file, *arguments, **keywords)

    read = pq.ParquetFile.read
    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetFile, "read", short_of_memory)
        with pytest.raises(ray_eval.EvaluationError, match=r"adding them failed: .*malloc"):
            run(job)
    assert run(job)[1] == 0


def test_a_filter_on_the_id_and_a_head_read_what_they_should(job):
    keys = run(job | {"protocols": ["sliding", "chunked"]})[0]["evaluation_id"].sort()
    whole = pl.read_parquet(job["out"] / "tokens/**/*.parquet")
    lazy = ray_eval.open(job["out"]).tokens
    for pick in (
        lambda rows: rows.head(500).filter(pl.col("position") > 3),
        lambda rows: rows.filter(pl.col("position") > 3).head(500),
        lambda rows: rows.filter(evaluation_id=keys[1], document=2).select("nll"),
        lambda rows: rows.filter(evaluation_id="absent"),
        lambda rows: rows.select(pl.len()),
    ):
        assert pick(lazy).collect().equals(pick(whole))
    next(job["out"].glob(f"tokens/{keys[0]}/*")).write_bytes(b"never read")
    assert len(lazy.filter(evaluation_id=keys[1]).collect()) == len(whole) / 2


def test_a_read_only_store_is_refused_at_once_and_can_be_read(job):
    run(job)
    if subprocess.run(["mount", "--bind", "-o", "ro", job["out"], job["out"]]).returncode:
        pytest.skip("mounting takes root")
    try:
        with pytest.raises(ray_eval.InputError, match=r"Read-only.* that you can write to"):
            run(job)
        assert len(ray_eval.open(job["out"]).leaderboard.collect()) == 1
    finally:
        subprocess.run(["umount", "--lazy", job["out"]], check=True)


def test_a_wait_is_told_of(monkeypatch, capsys):
    def fail_six_times():
        if len(pauses) < 6:
            raise OSError("it is away")

    monkeypatch.setattr(files.time, "sleep", (pauses := []).append)
    files.patiently(fail_six_times, 600, "the store")
    assert capsys.readouterr().err == "Waiting up to 600 s for the store (OSError: it is away).\n"
