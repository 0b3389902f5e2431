"""`run --follow`, while checkpoints land."""

import json
import os
import shutil
import signal
import threading
from dataclasses import dataclass

import pytest
import torch
from typer.testing import CliRunner

import ray_eval
from ray_eval import InputError
from ray_eval.cli.main import app
from ray_eval.models import watching
from ray_eval.pipeline import following
from ray_eval.spec.job import Model
from ray_eval.spec.job_file import make_job
from ray_eval.steps import workloads
from tests.executors.conftest import check_sums
from tests.support import tiny
from tests.support.faults import Script
from tests.support.processes import wait_until
from tests.support.training import expected_nll

TOKENIZER = tiny.byte_tokenizer("adds-bos")


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    monkeypatch.setattr(watching, "DISK_SECONDS", 0.02)


def at_waits(monkeypatch, *actions):
    """Does one before each look for checkpoints."""
    left = list(actions)

    class Clock:
        monotonic = staticmethod(watching.time.monotonic)

        def sleep(_):
            assert left, "it went on waiting"
            left.pop(0)()

    monkeypatch.setattr(watching, "time", Clock)
    return left


@dataclass
class Counting(Script):
    def __call__(self, spec):
        self.note("start")
        return super().__call__(spec)


class Enough(Exception):
    pass


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.long)])
def test_each_checkpoint_is_scored_once_by_an_engine_that_stays(
    job, tmp_path, monkeypatch, executor
):
    monkeypatch.setattr(
        workloads, "load_engine", script := Counting(tmp_path / "script", seconds=0)
    )
    told, run = [], tmp_path / "run"

    def land(step):
        tiny.save(run / f"step-{step}", "llama", TOKENIZER, seed=step)

    def tell(ended):
        told.append(sorted(result.step for result in ended.results))
        if len(told) == 3 and executor == "ray":  # as when its node is taken away
            os.kill(script.events("start")[0]["pid"], signal.SIGKILL)
        if len(told) == 4:
            raise Enough
        shutil.rmtree(run / f"step-{len(told)}")
        land(len(told) + 1)

    land(1)
    job |= {"models": f"{run}/step-*", "executor": executor, "workers": 1}
    with pytest.raises(Enough):
        following.follow(make_job(job), False, tell)
    assert told == [[1], [2], [3], [4]]
    assert len(script.events("start")) == (2 if executor == "ray" else 1)
    assert len({event["pid"] for event in script.events("load")[:3]}) == 1
    tables = ray_eval.open(job["out"])
    check_sums(job["out"], tables.results.collect())
    assert (
        tables.runs.select("scored", "tokens", "tokens_reused").collect().rows()
        == [(1, 3190, 0)] * 4
    )


def test_the_command_outlasts_an_empty_glob_and_a_broken_checkpoint(tmp_path, llama):
    texts, models = ["abc" * 9, "ab" * 9] * 5, [tiny.model("llama", seed) for seed in range(2)]
    models[1].lm_head.weight.data[:10] *= 100
    (tmp_path / "val.json").write_text(json.dumps(texts))
    job = {"models": {"source": "./step-*.pt", "base": str(llama)}, "corpora": "val.json"}
    job |= {"protocols": {"context": 16}, "watch": {"fail_on_regression": True}, "out": "out"}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"engine": "torch", "executor": "local"}))

    def train():
        wait_until(lambda: waits)
        for step, state in enumerate([models[0].state_dict(), {}, models[1].state_dict()]):
            torch.save(state, tmp_path / "draft")
            (tmp_path / "draft").rename(tmp_path / f"step-{step}.pt")
            wait_until(lambda step=step: len(list(tmp_path.glob("out/summaries/*"))) > step)

    waits, wait = [], watching.Watcher.wait
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watching.Watcher, "wait", lambda *given: (waits.append(1), wait(*given)))
        (trainer := threading.Thread(target=train, daemon=True)).start()
        ended = CliRunner().invoke(app, ["run", str(tmp_path / "job.yaml"), "--follow"])
    trainer.join()
    assert ended.exit_code == 3, ended.output
    assert "Waiting for one" in ended.stderr
    assert "step-1.pt on val.json (sliding) failed" in ended.stderr
    assert "• regressed: " in ended.stdout
    stored = ray_eval.open(tmp_path / "out").results.sort("step").collect()
    expected = [expected_nll(model, TOKENIZER, texts) for model in models]
    assert stored["nll"].to_list() == pytest.approx(expected, rel=1e-6)


def test_a_checkpoint_counts_once_it_has_stopped_changing(tmp_path, monkeypatch):
    def grow():
        with (tmp_path / "step-1.pt").open("a") as file:
            file.write("more")

    def idle():
        pass

    watcher = watching.Watcher(
        [Model(source=f"{tmp_path}/step-*.pt", base="a", marker="{name}.ok")]
    )
    marker = (tmp_path / "step-1.pt.ok").touch
    for actions in [idle, grow, grow, grow, idle], [idle, marker, idle], [idle, idle, grow, idle]:
        left = at_waits(monkeypatch, *actions)
        watcher.wait([])
        assert not left
        monkeypatch.undo()


def test_a_wrong_job_ends_it_and_a_later_fault_does_not(job, tmp_path, monkeypatch, script, capsys):
    job |= {"executor": "local", "models": f"{tmp_path}/step-*"}
    with pytest.raises(InputError, match="no such corpus file"):
        following.follow(make_job(job | {"corpora": "absent.jsonl"}), False, print)
    with pytest.raises(InputError, match="Remove --follow"):
        following.follow(make_job(job | {"gate": "a"}), False, print)

    def tell(ended):
        if ended.results[0].step == 2:
            raise Enough
        corpus.rename(tmp_path / "away")
        tiny.save(tmp_path / "step-2", "llama", TOKENIZER, seed=2)

    def mend(_, scored, at_most):
        if at_most == following.RETRY_SECONDS:
            (tmp_path / "away").rename(corpus)

    (corpus,) = job["corpora"]
    tiny.save(tmp_path / "step-1", "llama", TOKENIZER)
    monkeypatch.setattr(watching.Watcher, "wait", mend)
    with pytest.raises(Enough):
        following.follow(make_job(job), False, tell)
    assert "It is tried again in 60 s" in capsys.readouterr().err
