import json
from dataclasses import replace

import gguf
import pytest
from transformers import CONFIG_MAPPING
from typer.testing import CliRunner

from ray_eval.check import gguf_trials, run
from ray_eval.check.cases import save_tiny
from ray_eval.check.gguf_file import write_gguf
from ray_eval.cli.main import app
from ray_eval.engines import catalog

PATHS = "scoring", "shared prefixes", "confidence", "gate"
UNKNOWN_TO_TRANSFORMERS = "internlm2"  # it has Llama's tensors


@pytest.fixture
def check(monkeypatch):
    """In this process, and on llama.cpp alone."""
    monkeypatch.setattr(run, "ask_alone", lambda question, _: question())
    monkeypatch.setattr(run, "_check_transformers_format", lambda *_: [])
    return lambda *flags: CliRunner().invoke(app, ["check", "--json", *map(str, flags)])


def quantized_file(folder, architecture):
    (subject,) = save_tiny(folder, ["llama"])
    writer = gguf.GGUFWriter
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf, "GGUFWriter", lambda path, _: writer(path, architecture))
        kind = gguf.GGMLQuantizationType.Q4_0
        write_gguf(subject.model, folder / "m.gguf", kind, has_tokenizer=False)
    return folder / "m.gguf"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return quantized_file(tmp_path_factory.mktemp("gguf"), UNKNOWN_TO_TRANSFORMERS)


def rows_of_engine(ended):
    return [row for row in json.loads(ended.stdout) if row["engine"] == "llama-cpp"]


def statuses(ended):
    return [(row["path"], row["status"]) for row in rows_of_engine(ended)]


def slip_in(monkeypatch, **options):
    """Makes the engine run with options that nobody asked for."""
    try_engine = gguf_trials.try_engine

    def faulty(subject, spec):
        return try_engine(subject, replace(spec, options={**spec.options, **options}))

    monkeypatch.setattr(gguf_trials, "try_engine", faulty)


def test_tiny_files_agree_with_transformers(check):
    ended = check()
    assert (ended.exit_code, statuses(ended)) == (0, [(path, "ok") for path in PATHS] * 2)
    assert {row["limit"] for row in rows_of_engine(ended) if "F32" in row["model"]} == {1e-3}


@pytest.mark.long
def test_a_fault_shows_in_both_tiny_files(check, monkeypatch):
    slip_in(monkeypatch, rope_freq_scale=0.99)
    ended = check()
    assert (ended.exit_code, statuses(ended)) == (1, [(path, "mismatch") for path in PATHS] * 2)


def test_a_quantized_file_needs_no_transformers_and_its_rounding_is_no_mismatch(check, file):
    assert UNKNOWN_TO_TRANSFORMERS not in CONFIG_MAPPING
    ended = check("--model", file)
    assert (ended.exit_code, statuses(ended)) == (0, [(path, "ok") for path in PATHS])
    scoring = rows_of_engine(ended)[0]
    assert (scoring["yardstick"], scoring["difference"] > 1e-3) == ("llama.cpp", True)


@pytest.mark.parametrize(
    "fault",
    [{"rope_freq_scale": 0.99}, pytest.param({"cache_type_k": "q4_0"}, marks=pytest.mark.long)],
)
def test_a_fault_shows_in_a_quantized_file(check, file, fault, monkeypatch):
    slip_in(monkeypatch, **fault)
    ended = check("--model", file)
    assert (ended.exit_code, statuses(ended)[0]) == (1, ("scoring", "mismatch"))


def test_an_architecture_that_llama_cpp_lacks_is_named(check, tmp_path):
    ended = check("--model", quantized_file(tmp_path, "llama99"))
    assert ended.exit_code == 1
    assert "m.gguf: llama.cpp cannot load it" in ended.stderr
    assert "'llama99'" in ended.stderr


def test_a_file_needs_the_extra(check, file, monkeypatch):
    monkeypatch.setattr(catalog, "installed", dict)
    ended = check("--model", file)
    assert (ended.exit_code, "ray-eval[llama-cpp]" in ended.stderr) == (2, True)
