"""A scheduler's retries of one job."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from ray_eval.cli.main import app
from ray_eval.pipeline import run
from ray_eval.steps.scorer import Scorer
from tests.support import runs
from tests.support.engines import Formula
from tests.support.sampled import Bench, loss, records


class Crash(BaseException):
    pass


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path, records(40))
    bench.run("step-1", model={"series": "s", "step": 1})
    return bench


def attempt(bench, launch_id, step=2, scale=2, series="s"):
    """Its job has only the newest checkpoint, as when a trainer deletes the others."""
    job = bench.job(f"step-{step}", scale, model={"series": series, "step": step})
    (bench.folder / "job.yaml").write_text(json.dumps(job, default=str))
    words = [
        "run",
        str(bench.folder / "job.yaml"),
        "--fail-on-regression",
        "--launch-id",
        launch_id,
    ]
    with runs.using(Formula(lambda ids: loss(ids[1:], scale)), 2000):
        return CliRunner().invoke(app, words)


def test_a_manifest_whose_launch_id_was_not_replaced_is_refused(bench):
    ended = attempt(bench, "LAUNCH")
    assert (ended.exit_code, "Replace it" in ended.output) == (2, True)


def test_every_retry_fails_on_a_regression_and_the_next_launch_does_not(bench):
    for _ in range(3):
        ended = attempt(bench, "monday")
        assert ended.exit_code == 3
        assert ended.stdout.startswith("1 model regressed.")
        assert (bench.last_run()["status"], bench.last_run()["regressions"] > 0) == (
            "regressed",
            True,
        )
    assert bench.table("changes")["run_id"].n_unique() == 1
    assert attempt(bench, "tuesday").exit_code == 0


@pytest.mark.parametrize("place", [(Scorer, "score"), (run, "conclude"), (run, "note_change")])
def test_a_crash_before_or_after_the_regression_was_found_hides_nothing(bench, monkeypatch, place):
    def crash(*_, **__):
        raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(*place, crash)
        with pytest.raises(Crash):
            attempt(bench, "monday")
    assert attempt(bench, "monday").exit_code == 3


def test_a_retry_fails_though_a_better_checkpoint_has_taken_the_bad_ones_place(bench):
    assert attempt(bench, "monday").exit_code == 3
    shutil.rmtree(bench.folder / "step-2")
    assert attempt(bench, "monday", step=3, scale=0.9).exit_code == 3
    assert "step-2" in (bench.out / "summary.md").read_text()


def test_another_job_with_the_same_id_does_not_fail_with_it(bench):
    assert attempt(bench, "monday").exit_code == 3
    assert attempt(bench, "monday", step=7, scale=1.1, series="other").exit_code == 0
    assert attempt(bench, "monday").exit_code == 3
