"""The promises to earlier releases. `record.py` made each folder here with that release's code."""

import json
import tarfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.steps import workloads
from ray_eval.store.opening import open_store
from ray_eval.store.schemas import SCHEMAS
from tests.releases import record

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/interface.json"))
FORMAT_1 = Path(__file__).parent / "3a555a6"
FORMAT_2 = Path(__file__).parent / "008be5f"
FORMAT_4 = Path(__file__).parent / "6267f19"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def folder(release, tmp_path):
    with tarfile.open(release / "store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def without_bounds(rows):
    """Intervals are corrected as they are read, which tests/store/test_corrections.py checks."""
    return rows.drop("^.*(ppl|bpb|delta)_(low|high)$")


def test_every_flag_key_name_and_column_is_still_there(release, folder):
    promised = json.loads((release / "interface.json").read_bytes())
    offered = record.interface(folder / "out")

    def is_offered(name, heading):
        """A struct may gain fields at its end, as a table may gain columns."""
        longer = name.removesuffix("}))") + ", '" if name.endswith("}))") else None
        own = offered.get(heading, ())
        return name in own or (longer and any(one.startswith(longer) for one in own))

    gone = {
        heading: [name for name in names if not is_offered(name, heading)]
        for heading, names in promised.items()
    }
    assert {heading: names for heading, names in gone.items() if names} == {}


def test_its_store_opens_whole(folder):
    tables = record.tables_of(folder / "out")
    for file in (folder / "read").iterdir():
        then = without_bounds(pl.read_parquet(file))
        assert len(then)
        assert_frame_equal(tables[file.stem].select(then.columns), then)
    opened = ray_eval.open(folder / "out")
    scores = opened.document_scores.collect()
    assert scores["row"].null_count() == len(scores) == opened.latest.collect()["documents"].sum()
    for command in "show", "report":
        assert CliRunner().invoke(app, [command, "--out", str(folder / "out")]).exit_code == 0


@pytest.mark.parametrize("release", [FORMAT_2])
def test_nothing_in_a_store_of_format_2_is_scored_again(folder, monkeypatch):
    monkeypatch.setattr(workloads, "load_engine", None)
    jobs = list(folder.glob("*.yaml"))
    for job in jobs:
        ray_eval.run(job)
    tables = record.tables_of(folder / "out")
    # The reader of questions has been fixed since, so the task's results are made of their sums.
    results = tables["results"]
    old, new = (results.filter(protocol="task", format=number) for number in (2, 7))
    assert set(results.drop_nulls("outdated")["evaluation_id"]) == set(old["evaluation_id"])
    same = "model", "nll", "tokens", "acc", "acc_norm"
    assert_frame_equal(new.select(same), old.select(same), check_row_order=False)
    assert len(new) == len(results.filter(format=7)) == 2

    is_old = ~pl.col("evaluation_id").is_in(new["evaluation_id"].implode())
    for name in "results", "comparisons", "documents":
        then = without_bounds(pl.read_parquet(folder / "read" / f"{name}.parquet"))
        if name == "results":  # checkpoints that a job lists by name now get their labels
            steps = pl.col("model").str.strip_prefix("run/step-").cast(int)
            then = then.with_columns(series=pl.lit("run/step-*"), step=steps)
        assert_frame_equal(tables[name].filter(is_old).select(then.columns), then)
    assert tables["runs"].sort("started_at")["tokens"].tail(len(jobs)).to_list() == [0] * len(jobs)


@pytest.mark.parametrize("release", [FORMAT_4])
def test_a_store_of_format_4_answers_its_jobs_and_its_gates_gain_sizes(folder, monkeypatch):
    monkeypatch.setattr(workloads, "load_engine", None)
    before = record.tables_of(folder / "out")["comparisons"]
    assert set(before["cache_size"]) == set(before["run_id"]) == {None}
    for job in folder.glob("*.yaml"):
        ray_eval.run(job)
    tables = record.tables_of(folder / "out")
    assert json.loads((folder / "out/store.json").read_bytes()) == {"format": 7}
    assert set(tables["results"].select("format", "outdated").rows()) == {(4, None)}
    for name in "comparisons", "documents":
        then = pl.read_parquet(folder / "read" / f"{name}.parquet")
        assert_frame_equal(tables[name].select(then.columns), then)
    assert set(tables["comparisons"]["engine_options"]) == {"{}"}
    gates = tables["runs"].drop_nulls("judged")
    assert set(tables["comparisons"]["run_id"]) == set(gates["run_id"])
    assert gates["judged"].sum() == tables["comparisons"]["verdict"].count()


def test_a_migration_changes_nothing_that_a_reader_sees(folder):
    read = record.tables_of(out := folder / "out")
    open_store(str(out), writes=True)
    for name, rows in read.items():
        if name in SCHEMAS and len(rows):  # plain polars takes one schema
            assert_frame_equal(pl.read_parquet(out / name / "**/*.parquet"), rows)


@pytest.mark.parametrize("release", [FORMAT_1])
def test_results_of_format_1_are_full_results(folder):
    read = record.tables_of(folder / "out")
    for name in "results", "domains", "comparisons", "changes":
        assert set(read[name]["share_scored"]) == {1}
    for name in "results", "domains":
        assert all(read[name]["ppl"].equals(read[name][f"ppl_corpus_{e}"]) for e in ("low", "high"))
    assert set(read["comparison_documents"]["weight"]) == {1}
    assert set(read["runs"]["tokens_reused"]) == set(read["results"]["sample_of"]) == {None}
