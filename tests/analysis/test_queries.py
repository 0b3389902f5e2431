import csv
import io
import json
import shutil

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.analysis.query import query as run_query
from ray_eval.cli.main import app
from ray_eval.store import index
from ray_eval.store.opening import open_store
from tests.support.stored import add_result

DRAW = np.random.default_rng(0)
BASE = DRAW.normal(3, 0.5, 100)


def noise():
    return DRAW.normal(0, 0.02, len(BASE))


def query(out, sql, *flags):
    return CliRunner().invoke(
        app, ["query", sql, "--out", str(out), *flags], catch_exceptions=False
    )


def test_the_leaderboard_goes_by_bits_per_byte_and_ties_by_a_paired_test(tmp_path):
    wobble = noise()
    add_result(tmp_path, "first", BASE + 1)  # the weights that the name stood for before
    add_result(tmp_path, "first", BASE)
    add_result(tmp_path, "as good", BASE + wobble - wobble.mean() + 0.001)
    add_result(tmp_path, "a little worse", BASE + noise() + 0.03)
    add_result(tmp_path, "small tokens", BASE + noise() + 0.5, tokens=400)
    add_result(tmp_path, "other context", BASE - 1, context=16)
    board = ray_eval.open(tmp_path).leaderboard.collect()
    assert board.select("board", "rank", "is_tied", "model").rows() == [
        (1, 1, True, "first"),
        (1, 1, True, "as good"),
        (1, 3, False, "a little worse"),
        (1, 4, False, "small tokens"),
        (2, 1, False, "other context"),
    ]
    assert board["bpb_low"][2] < board["bpb"][0]  # unpaired, it would have tied
    assert board["ppl"].arg_min() == 3


def test_the_index_follows_the_folder_and_spares_its_files(tmp_path, monkeypatch):
    def models():
        return sorted(ray_eval.open(tmp_path).latest.collect()["model"])

    monkeypatch.setattr(index, "SETTLING_SECONDS", 0)
    gone = add_result(tmp_path, "gone", BASE)
    assert models() == ["gone"]
    add_result(tmp_path, "new", BASE + 1)
    shutil.rmtree(tmp_path / "results" / gone["evaluation_id"])
    assert models() == ["new"]
    (tmp_path / "index/results.parquet").write_bytes(b"damaged")
    assert models() == ["new"]
    monkeypatch.delattr(index, "_entry")
    assert models() == ["new"]


def test_a_query_prints_a_table_csv_or_json_and_text_stays_text(tmp_path):
    names = ["=1+1", "-2", "@x", " +cmd", "a;=b", 'plain, "quoted"', "\x1b[31m"]
    for number, name in enumerate(names):
        add_result(tmp_path, name, BASE + number, tags=["t"] * (number % 2))
    sql = 'SELECT model, -rank AS "=rank", tags, sqrt(-bpb) AS odd FROM leaderboard'
    header, *rows = csv.reader(io.StringIO(query(tmp_path, sql, "--csv").stdout))
    assert header == ["model", "'=rank", "tags", "odd"]
    assert [row[0] for row in rows] == [f"'{name}" for name in names[:4]] + [
        *names[4:6],
        "\\x1b[31m",
    ]
    assert rows[1][1:3] == ["-2", '["t"]']
    as_json = json.loads(query(tmp_path, sql, "--json").stdout)
    assert as_json[0] == {"model": "=1+1", "=rank": -1, "tags": [], "odd": None}
    table = query(tmp_path, sql).stdout
    assert (len(table.splitlines()), "\x1b" in table) == (2 + len(names), False)
    tagged = query(
        tmp_path, "SELECT count(*) AS n FROM results WHERE array_contains(tags, 't')", "--json"
    )
    assert json.loads(tagged.stdout) == [{"n": 3}]


@pytest.mark.parametrize(
    ("sql", "cure"),
    [
        ("SELECT * FROM result", "Did you mean 'results'?"),
        ("SELECT modle FROM results", "Did you mean 'model'?"),
        ("SELECT * FROM read_csv('absent.csv')", "Check the path"),
        ("SELEKT", "The query failed"),
        ("", "The query failed"),
    ],
)
def test_a_bad_query_gets_a_message(tmp_path, sql, cure):
    add_result(tmp_path, "m", BASE)
    ended = query(tmp_path, sql)
    assert (ended.exit_code, cure in ended.stderr) == (2, True), ended.stderr


def asked(out, *words):
    return CliRunner().invoke(app, ["query", *words, "--out", str(out)], catch_exceptions=False)


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM results",
        "/* tidy */ drop table results",
        "TRUNCATE results",
        "WITH old AS (SELECT 1) DELETE FROM results",
        "CREATE TABLE mine AS SELECT * FROM results",
    ],
)
def test_a_query_that_would_write_is_refused(tmp_path, sql):
    add_result(tmp_path, "delete", [1.0] * 8)
    assert (ended := asked(tmp_path, sql)).exit_code == 2
    assert "only reads the store" in ended.stderr
    assert "1" in asked(tmp_path, "SELECT count(*) FROM results WHERE model = 'delete'").stdout


def test_show_tables_lists_tables_and_views(tmp_path):
    add_result(tmp_path, "m", [1.0] * 8)
    assert {"results", "tokens", "leaderboard"} <= set(
        asked(tmp_path, "show tables;").stdout.split()
    )


def test_no_escape_code_reaches_a_terminal_through_csv(tmp_path):
    add_result(tmp_path, "a\x1b[2J\x9b\nb", [1.0] * 8)
    printed = asked(tmp_path, "SELECT model FROM results", "--csv").stdout
    assert printed == '"model"\n"a\\x1b[2J\\x9b\nb"\n'


def test_one_document_ranks_by_value_and_two_give_no_impossible_bound(tmp_path):
    for name, loss in ("good", 1.0), ("twin", 1.0), ("bad", 900.0):
        add_result(tmp_path / "one", name, [loss])
    board = ray_eval.open(tmp_path / "one").leaderboard.collect()
    assert board["model", "rank"].rows() == [("good", 1), ("twin", 1), ("bad", 3)]
    result = add_result(tmp_path / "two", "m", [1.0, 3.0])
    assert (result["ppl_low"], result["bpb_low"]) == (1, 0)


def test_a_table_that_a_measure_declares_is_read_like_any_other(tmp_path):
    store = open_store(str(tmp_path), writes=True)
    columns = {"evaluation_id": pl.String(), "vowels": pl.Int64()}
    store.declare_table("letters", columns)
    store.write_table("letters", "e", [pl.DataFrame({"vowels": [3, 4]})], columns)
    assert ray_eval.open(tmp_path).letters.collect().rows() == [("e", 3), ("e", 4)]
    assert run_query("SELECT sum(vowels) FROM letters", store).item() == 7
    assert not hasattr(ray_eval.open(tmp_path), "digits")
