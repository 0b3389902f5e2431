"""A new engine takes a declaration, a class, and one line of the catalogue. All are here."""

import json
import math
from unittest.mock import patch

import numpy as np
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.engines.declaration import Declaration
from ray_eval.spec.engine_options import CATALOG
from tests.support import runs, tiny
from tests.support.corpora import letters

LOADED = []


class DieEngine:
    """Every token is as likely as one side of a die."""

    method = hardware = "a fair die"
    can_swap = False

    def __init__(self, spec):
        LOADED.append(spec)
        self._logprob = -math.log(spec.options.get("sides", 6))

    def score(self, windows):
        return [{"logprob": np.full(window.targets.sum(), self._logprob)} for window in windows]

    def close(self):
        pass


class Die(Declaration):
    name = "die"
    devices = ("cpu",)
    options = ("sides", "colour")
    neutral_options = ("colour",)
    has_probe = True

    def import_engine(self, spec):
        return DieEngine

    def probe(self, name, spec):
        return "a die needs two sides" if spec.options.get("sides") == 1 else ""


DECLARATION = Die()


@pytest.fixture
def job(tmp_path):
    LOADED.clear()
    model = runs.without_weights(tmp_path / "model", tiny.byte_tokenizer("eos"))
    with patch.dict(CATALOG, die=__name__):
        yield runs.job_in(tmp_path, [letters(100), letters(7)]) | {"models": model, "engine": "die"}


def with_options(job, **options):
    return job | {"models": {"source": job["models"], "engine_options": options}}


def test_its_result_is_stored_under_the_options_that_matter(job):
    ray_eval.run(with_options(job, sides=20))
    ray_eval.run(with_options(job, sides=8))
    ray_eval.run(with_options(job, sides=8, colour="red"))
    assert [spec.options for spec in LOADED] == [{"sides": 20}, {"sides": 8}]

    stored = ray_eval.open(job["out"]).results.collect().sort("ppl")
    assert stored["ppl"].to_list() == pytest.approx([8, 20])
    assert [json.loads(options)["sides"] for options in stored["engine_options"]] == [8, 20]
    assert stored.select("engine", "method").unique().rows() == [("die", "a fair die")]


def test_auto_takes_it_when_no_earlier_engine_will_do(job):
    del CATALOG["vllm"]  # it would be imported, to ask whether it has this option
    results = ray_eval.run(with_options(job | {"engine": "auto"}, sides=12))
    assert results.select("engine", "ppl").row(0) == ("die", pytest.approx(12))


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"side": 8}, {}, "the die engine cannot honour .*'side'. Did you mean 'sides'"),
        ({"sides": 1}, {}, "a die needs two sides"),
        ({}, {"confidence": True}, "needs all the model's logits, which this engine does not give"),
        ({}, {"models": "m.gguf"}, "the die engine does not take GGUF files"),
        ({}, {"engine": "dye"}, "'server' or 'die'"),
    ],
)
def test_what_it_does_not_declare_is_refused_before_it_loads(job, options, change, message):
    with pytest.raises(ray_eval.InputError, match=message):
        ray_eval.run(with_options(job, **options) | change)
    assert not LOADED


def test_it_is_refused_on_a_device_that_it_does_not_declare(job, monkeypatch):
    monkeypatch.setattr(DECLARATION, "devices", ("gpu",))
    with pytest.raises(ray_eval.InputError, match=r"not run on a CPU\. Set the device to gpu"):
        ray_eval.run(job)


def test_the_check_command_finds_that_it_is_not_the_model(job, llama, monkeypatch):
    del CATALOG["vllm"], CATALOG["torch"]
    monkeypatch.setattr("ray_eval.check.run.ask_alone", lambda question, _: question())
    ended = CliRunner().invoke(app, ["check", "--model", str(llama), "--json"])
    rows = [row for row in json.loads(ended.stdout) if row["engine"] == "die"]
    assert {(row["path"], row["status"]) for row in rows} == {("a fair die", "mismatch")}
