"""The local executor: its faults, and what it leaves of its caller's process."""

import logging
import os
import random
import shutil
import signal
import threading

import numpy as np
import pytest
import torch

import ray_eval
from ray_eval.core import machine
from ray_eval.corpus import tokenizing
from ray_eval.executors import faults, in_process
from ray_eval.steps.scorer import Scorer
from tests.executors.conftest import TEXTS, check_sums
from tests.support import reference, tiny
from tests.support.corpora import write_jsonl
from tests.support.processes import wait_until

HELD = torch.nn.Embedding(2, 2, dtype=torch.float64)


def the_held_module():
    return HELD, "ab"


@pytest.fixture
def job(job):
    return job | {"executor": "local"}


@pytest.fixture
def script(script):
    script.seconds = 0
    return script


def test_it_scores_in_the_calling_thread_and_loads_each_model_once(job, script, gpt2, capsys):
    job |= {"models": [*job["models"], gpt2], "protocols": ["sliding", "packed"]}
    assert len(ray_eval.run(job)) == 4
    assert len(script.events("load")) == 2
    where = {(entry["pid"], entry["thread"]) for entry in script.events("score")}
    assert where == {(os.getpid(), threading.get_ident())}
    assert "Executor: local" in capsys.readouterr().err


def test_out_of_memory_costs_the_shard_in_flight_and_no_try(job, script):
    script.least_halvings = faults.MAX_TRIES
    check_sums(job["out"], ray_eval.run(job))
    assert script.scored_again() == faults.MAX_TRIES


def test_a_model_that_never_fits_stops_no_other(job, script, llama, tmp_path):
    large = tiny.save(tmp_path / "large", "llama", tiny.byte_tokenizer("adds-bos"), seed=1)
    script.too_large = str(large)
    with pytest.raises(ray_eval.EvaluationError, match=r"large on .*MemoryError") as raised:
        ray_eval.run(job | {"models": [large, llama]})
    assert raised.value.results["model"].to_list() == [str(llama)]
    check_sums(job["out"], raised.value.results)


def test_a_model_that_does_not_load_stops_no_other(job, llama, gpt2, tmp_path):
    half = shutil.copytree(llama, tmp_path / "half")
    (half / "model.safetensors").write_bytes((llama / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(ray_eval.EvaluationError, match=r"half on .* did not load") as raised:
        ray_eval.run(job | {"models": [gpt2, half, llama]})
    expected = [sum(reference.evaluate(m, "sliding", TEXTS, tiny.LIMIT)) for m in (gpt2, llama)]
    assert raised.value.results["nll"].to_list() == pytest.approx(expected, rel=1e-6)


def test_a_dead_engine_is_replaced(job, script):
    script.cues = {3: "die"}
    check_sums(job["out"], ray_eval.run(job))
    assert (script.scored_again(), len(script.events("load"))) == (1, 2)


def test_a_shard_that_always_fails_names_its_document_and_spares_the_rest(job, script, tmp_path):
    script.poison = "die"
    records = [{"id": f"d{n}", "text": text} for n, text in enumerate(["abc", "de", "fg!hi", "jk"])]
    job["corpora"].insert(0, write_jsonl(tmp_path / "poisoned.jsonl", records))
    with pytest.raises(ray_eval.EvaluationError, match=r"failed on .* document 'd2'") as raised:
        ray_eval.run(job)
    check_sums(job["out"], raised.value.results)


def test_a_damaged_shard_is_scored_again(job, script, monkeypatch):
    def score_and_damage(*arguments):
        score(*arguments)
        if len(script.events("score")) == 5:
            min(job["out"].glob("shards/**/*.parquet")).write_bytes(b"PAR1")

    score = Scorer.score
    monkeypatch.setattr(Scorer, "score", score_and_damage)
    check_sums(job["out"], ray_eval.run(job))
    assert script.scored_again() == 1


def test_the_weights_load_while_slow_text_is_tokenized(job, script, monkeypatch):
    def write_after_the_load(*arguments):
        wait_until(lambda: script.events("load"), seconds=60)
        return write_parts(*arguments)

    write_parts = tokenizing.write_parts
    monkeypatch.setattr(tokenizing, "write_parts", write_after_the_load)
    check_sums(job["out"], ray_eval.run(job))
    assert len(script.events("load")) == 1


def test_bad_text_is_refused_without_loading(job, script, monkeypatch):
    monkeypatch.setattr(in_process, "HEAD_START_SECONDS", 60)
    write_jsonl(job["corpora"][0], ["fine", {"body": "b"}])
    with pytest.raises(ray_eval.InputError, match="line 2: there is no field 'text'"):
        ray_eval.run(job)
    assert not script.events("load")


def state_of_the_process():
    return {
        "threads": torch.get_num_threads(),
        "seeds": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"},
        "dtype": torch.get_default_dtype(),
        "modes": (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()),
        "precision": torch.get_float32_matmul_precision(),
        "logging": logging.root.manager.disable,
    }


def test_the_callers_process_is_left_as_it_was(job, tmp_path):
    (tmp_path / "rude.py").write_text(
        "import os, random, signal, numpy, torch\n"
        "def load():\n"
        "    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)\n"
        "    os.environ['RUDE'] = '1'\n"
        "    if __import__('threading').current_thread().name == 'MainThread':\n"
        "        signal.signal(signal.SIGUSR1, print)\n"
        "    return torch.nn.Embedding(9, 9), 'abcdefg \\n'"
    )
    job["models"].append({"factory": "rude:load", "code": tmp_path})
    before = state_of_the_process()
    assert len(ray_eval.run(job | {"threads": torch.get_num_threads() + 1})) == 2
    assert state_of_the_process() == before


def test_the_callers_settings_for_speed_change_no_bit(job, tmp_path):
    plain = ray_eval.run(job)["nll"][0]
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            before = state_of_the_process()
            assert ray_eval.run(job | {"out": tmp_path / "again"})["nll"][0] == plain
            assert state_of_the_process() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_a_module_that_the_caller_holds_keeps_its_dtype(job):
    ray_eval.run(job | {"models": the_held_module, "corpora": [["abba"]]})
    assert HELD.weight.dtype == torch.float64


@pytest.mark.skipif(bool(machine.gpu_files()), reason="this machine has a GPU")
def test_a_gpu_that_is_not_there_is_refused(job):
    with pytest.raises(ray_eval.InputError, match="needs a node with 1 GPU, and the largest has 0"):
        ray_eval.run(job | {"device": "gpu"})
