"""Stores of format 2 show the corrected intervals, from their sums."""

import json
import math
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import ray_eval
from ray_eval.steps import workloads
from ray_eval.store import corrections
from ray_eval.store.opening import open_store
from ray_eval.store.store import as_parquet

RELEASE = Path(__file__).parents[1] / "releases/008be5f/store.tar.xz"


@pytest.fixture
def out(tmp_path):
    with tarfile.open(RELEASE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "out"


def rewrite(folder, change):
    for file in folder.rglob("*.parquet"):
        rows = pl.read_parquet(file)
        file.write_bytes(as_parquet(change(rows), dict(rows.schema)))


def stored(out, table):
    return pl.read_parquet(out / table / "**/*.parquet")


def satterthwaite(sizes):
    return (sizes**1.5).sum() ** 2 / (sizes**3.0).sum()


def test_results_and_domains_get_satterthwaites_interval_and_no_file_changes(out):
    before = stored(out, "results")
    tables = ray_eval.open(out)
    documents = tables.documents.collect()
    rows = tables.results.collect().to_dicts() + tables.domains.collect().to_dicts()
    moved = 0
    for row in rows:
        if row["share_scored"] == 1:
            names = {"evaluation_id", "domain"} & row.keys()
            own = documents.filter(pl.col(name).eq_missing(row[name]) for name in names)
            freedom = min(satterthwaite(own["tokens"].to_numpy()), len(own) - 1)
            expected = stats.t.interval(0.95, freedom, math.log(row["ppl"]), row["nll_se"])
            assert (row["ppl_low"], row["ppl_high"]) == pytest.approx(np.exp(expected))
            moved += freedom < len(own) - 1.1
    assert moved
    assert stored(out, "results").equals(before)


def test_a_sample_keeps_its_error_from_sampling(out):
    tables = ray_eval.open(out)
    documents = tables.documents.join(tables.samples, ["evaluation_id", "document"]).collect()
    new = tables.results.collect()
    for old in stored(out, "results").filter(pl.col("share_scored") < 1).to_dicts():
        own = documents.filter(evaluation_id=old["evaluation_id"])
        sampling = math.log(old["ppl_corpus_high"] / old["ppl"])
        source = math.sqrt(math.log(old["ppl_high"] / old["ppl"]) ** 2 - sampling**2)
        freedom = satterthwaite((own["tokens"] * own["weight"]).to_numpy())
        source *= stats.t.ppf(0.975, freedom) / stats.t.ppf(0.975, len(own) - 1)
        high = new.filter(evaluation_id=old["evaluation_id"])["ppl_high"][0]
        assert math.log(high / old["ppl"]) == pytest.approx(math.hypot(sampling, source))


def test_intervals_without_sums_grow_alike_and_only_once(out):
    """The first document is made so long that about one degree of freedom is left."""
    longer = pl.col("tokens", "bytes", "nll") * pl.when(document=0).then(300).otherwise(1)
    rewrite(out / "spans", lambda rows: rows.with_columns(longer))

    def margins(table, name):
        return (table[f"{name}_high"] / table[name]).log().to_numpy()

    old = stored(out, "temperatures")
    read = ray_eval.open(out).temperatures.collect()
    plain = ray_eval.open(out).results.select("evaluation_id", "ppl_high").collect()
    both = read.filter(temperature=1).join(plain, "evaluation_id")
    assert both["ppl_high"].to_list() == pytest.approx(both["ppl_high_right"].to_list())
    growth = margins(read, "ppl") / margins(old, "ppl")
    assert abs(growth - 1).max() > 1
    assert margins(read, "entropy_ppl") == pytest.approx(growth * margins(old, "entropy_ppl"))

    for _ in range(2):
        (out / "store.json").write_text(json.dumps({"format": 2}))
        open_store(str(out), writes=True)
        assert_frame_equal(stored(out, "temperatures"), read)


def test_a_query_reads_only_the_sums_that_it_needs(out, monkeypatch):
    read, spans = [], corrections._spans
    monkeypatch.setattr(corrections, "_spans", lambda *given: read.append(given) or spans(*given))
    results = ray_eval.open(out).results
    results.select("model", "ppl").collect()
    assert not read
    rows = results.filter(protocol="packed").collect()
    assert len(read) == rows["evaluation_id"].n_unique() < 5


def test_every_stored_change_in_perplexity_agrees_with_its_ratio(out):
    disagrees = (pl.col("ppl_ratio_low") > 1) != (pl.col("ppl_delta_low") > 0)
    assert len(stored(out, "comparison_positions").filter(disagrees))
    rewrite(out / "comparisons", lambda rows: rows.with_columns(ppl_delta_low=-1.0))
    for name in "comparisons", "comparison_domains", "comparison_positions":
        assert getattr(ray_eval.open(out), name).filter(disagrees).collect().is_empty()


def passing(rows, limit):
    check = pl.element().struct.with_fields(verdict=pl.lit("pass"), limit=limit)
    verdict = pl.when(pl.col("verdict").is_not_null()).then(pl.lit("pass"))
    return rows.with_columns(pl.col("checks").list.eval(check), verdict=verdict)


def test_a_pass_stays_only_if_it_is_whole_and_still_within_its_limits(out):
    def verdicts():
        rows = ray_eval.open(out).comparisons.filter(~pl.col("is_noise_floor"))
        return rows.sort("share_scored").collect()["verdict"].to_list()

    assert verdicts() == ["fail", "fail"]
    rewrite(out / "comparisons", lambda rows: passing(rows, 1e9))
    assert verdicts() == [None, "pass"]
    rewrite(out / "comparisons", lambda rows: passing(rows, pl.field("value")))
    assert verdicts() == [None, None]


def test_a_pass_on_chats_is_withdrawn_since_it_saw_only_their_text(out):
    rewrite(out / "comparisons", lambda rows: passing(rows, 1e9))
    options = pl.lit('{"messages_field": "messages"}')
    rewrite(out / "results", lambda rows: rows.with_columns(corpus_options=options))
    for writes in False, True:
        open_store(str(out), writes=writes)
        assert ray_eval.open(out).comparisons.collect()["verdict"].unique().to_list() == [None]


@pytest.mark.parametrize("has_passed", [False, True])
def test_an_early_pass_does_not_stand_in_and_an_early_fail_does(out, monkeypatch, has_passed):
    (old,) = stored(out, "comparisons").filter(pl.col("share_scored") < 1)["comparison_id"]
    if has_passed:
        rewrite(out / "comparisons", lambda rows: passing(rows, 1e9))
    else:
        monkeypatch.setattr(workloads, "load_engine", None)
    rows = ray_eval.gate(out.parent / "early.yaml")
    assert rows["verdict"].to_list() == ["fail"]
    assert (rows["comparison_id"][0] != old) == has_passed
    assert ray_eval.gate(out.parent / "early.yaml").drop("run_id").equals(rows.drop("run_id"))
