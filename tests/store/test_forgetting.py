import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from tests.support import runs
from tests.support.corpora import letters
from tests.support.sampled import Bench, records


def forget(out, *words):
    return CliRunner().invoke(app, ["forget", *words, "--out", str(out)])


def files(out):
    kept = (path for path in out.rglob("*") if path.is_file() and path.parent.name != "index")
    return {path: path.read_bytes() for path in kept}


def mentions(out, key):
    opened = ray_eval.open(out)
    tables = {n: getattr(opened, n).collect() for n in dir(opened) if not n.startswith("_")}
    named = [name for name, table in tables.items() if key in str(table.rows())]
    return named + [path for path in files(out) if key in str(path)]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, records(40))


def test_a_model_goes_with_all_that_hangs_on_it_and_nothing_else(bench):
    job = {"keep_tokens": True, "baselines": True}
    kept, gone = (bench.run(f"s-{n}", n, job=job, model={"series": "s", "step": n}) for n in (1, 2))
    before, own = files(bench.out), mentions(bench.out, kept["evaluation_id"])
    changes = len(bench.table("changes"))
    assert "Would remove 1 result(s)" in forget(bench.out, "s-2", "--dry-run").stdout
    assert files(bench.out) == before
    assert f"{changes} change(s)" in forget(bench.out, "s-2").stdout
    assert mentions(bench.out, gone["evaluation_id"]) == []
    assert set(own) - set(mentions(bench.out, kept["evaluation_id"])) == {"changes"}
    assert bench.run("s-2", 2)["tokens"] == bench.scored


def test_documents_that_another_result_uses_stay(bench):
    old = bench.run()
    bench.records = records(44)
    new = bench.run()
    assert forget(bench.out, old["evaluation_id"][:6]).exit_code == 0
    bench.records = records(43)
    bench.run()
    assert bench.scored == 0
    assert new["evaluation_id"] in bench.table("results")["evaluation_id"]
    forget(bench.out, "m")
    assert not [path for path in files(bench.out) if "sums" in path.parts]


def test_a_result_with_two_names_loses_only_the_one(bench):
    key = bench.run("a")["evaluation_id"]
    bench.run("b")
    assert "stays under another name" in forget(bench.out, "a").stdout
    assert bench.table("results")["model", "evaluation_id"].rows() == [("b", key)]
    assert len(bench.table("documents")) == 40


def test_a_reference_takes_its_comparisons_and_states_along(tmp_path, llama):
    job = runs.job_in(tmp_path, [letters(50)]) | {"gate": {"reference": llama}}
    (row,) = ray_eval.gate(job | {"models": {"source": llama, "dtype": "bfloat16"}}).to_dicts()
    assert "1 comparison(s)" in forget(job["out"], row["reference_id"]).stdout
    for key in "reference_id", "comparison_id":
        assert mentions(job["out"], row[key]) == []
    assert "documents" in mentions(job["out"], row["evaluation_id"])


def test_a_doubtful_name_removes_nothing(bench):
    key = bench.run("model")["evaluation_id"]
    for which, told in ("modle", "model"), (key[:2], "6 characters"), ("", "6 characters"):
        ended = forget(bench.out, which)
        assert ended.exit_code == 2
        assert told in ended.stderr
    assert len(bench.table("results")) == 1
