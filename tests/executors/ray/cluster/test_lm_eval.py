"""The task's files are gone once it is rendered. `make lint` checks who imports lm-eval."""

import shutil

import pytest

import ray_eval
from ray_eval.steps import resolve
from tests.lm_eval_tasks.conftest import job_of, listing, save_model, write_task
from tests.lm_eval_tasks.test_metrics import CODE
from tests.support import tasks


@pytest.mark.parametrize("keys", [{}, pytest.param({"precision": 0.1}, marks=pytest.mark.long)])
def test_workers_need_only_the_requests(job, tmp_path, monkeypatch, keys):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    own = {"process_results": "utils.as_accuracy", "metric_list": listing("acc")}
    source = write_task(tmp_path / "task", "own", tasks.quiz(400 if keys else 20), CODE, **own)
    here = job_of(save_model(tmp_path / "model"), {"source": source} | keys, tmp_path / "here")
    expected = ray_eval.run(here)

    def render_and_remove(*arguments, render=resolve.rendered):
        found = render(*arguments)
        shutil.rmtree(tmp_path / "task")
        return found

    monkeypatch.setattr(resolve, "rendered", render_and_remove)
    found = ray_eval.run(job | {"models": here["models"], "corpora": here["corpora"]})
    assert found["evaluation_id"].item() == expected["evaluation_id"].item()
    assert found["acc"].item() == pytest.approx(expected["acc"].item(), rel=1e-5)
    assert found["metrics"].item()[0]["value"] == pytest.approx(found["acc"].item())
